"""What each role may do, as Redis ACL rules.

Each pair of brackets allows its commands on its keys and nothing else. Listing commands by key
also means that nobody can give a key another type, which would stop the scheduler reading it.
"""

import hashlib

from mlsched.model.members import Role
from mlsched.store import keys

_SESSION = "+ping +hello +auth +select +time +multi +exec +discard +acl|whoami +role +wait"
_ANYONE = "*"
READER_PREFIX = "reader+"
PUBLIC_READS = "hget hmget hgetall hrandfield hexists smembers sismember zrange lrange exists"


def password_hash(password: str) -> str:
    """Hash a password as Redis's ACLs do. A plain hash will do, as each is long and random."""
    return hashlib.sha256(password.encode()).hexdigest()


def _allow(commands: str, *patterns: str) -> str:
    return (
        f"({' '.join([*(f'+{name}' for name in commands.split()), *(f'~{p}' for p in patterns)])})"
    )


def _public() -> list[str]:
    return [
        _allow(PUBLIC_READS, "mlsched:public:*"),
        _allow("smembers sismember", keys.cancels(_ANYONE)),
    ]


def _user(name: str) -> list[str]:
    own = f"mlsched:user:{name}:"
    return [
        *_public(),
        # A script runs with its caller's rights, so this opens nothing by itself.
        _allow("eval", own + "*"),
        _allow("xadd xrange xrevrange xlen", keys.user_events(name)),
        _allow("incr", keys.job_counter(name), keys.SLURM_ID),
        _allow("get incrby", keys.blob_bytes(name)),
        _allow("get set", own + "token:*", own + "key:*"),
        _allow("get set exists", keys.blob(name, "*")),
        _allow("sadd", keys.cancels(name)),
        _allow("hget", keys.finished_private(name)),
        _allow("hmget", keys.curves(name)),
        _allow("xread xrevrange", f"mlsched:out:{name}@*"),
        f"(+subscribe &mlsched:out:{name}@*)",
        f"(+publish &mlsched:in:{name}@*)",
    ]


def _node(name: str) -> list[str]:
    queue = keys.node_queue(name)
    return [
        _allow("hget hmget hexists sismember", keys.CLUSTER, keys.NODES, keys.STREAMS),
        _allow("get", keys.answer(name, "*")),
        _allow("eval", f"mlsched:node:{name}:*"),
        _allow("xadd xlen", keys.node_events(name), keys.node_reports(name)),
        _allow("get set del", keys.node_claim(name)),
        _allow("hgetall hmget", keys.assigned(name)),
        # A blob's name is a keyed hash, which a node learns only from its own assignments.
        _allow("mget", keys.blob(_ANYONE, "*")),
        _allow("sismember", keys.cancels(_ANYONE)),
        _allow("xadd xrevrange expire", f"mlsched:out:*@{name}/*"),
        f"(+publish &mlsched:out:*@{name}/*)",
        f"(+subscribe &mlsched:in:*@{name}/*)",
        _allow(
            "lpush rpush brpop rpop llen del exists expire pexpire evalsha script|exists "
            "script|load "
            "sadd srem smembers sismember scard zadd zrem zscore zrangebyscore",
            f"{queue}*",
            f"_kombu.binding*.{queue}",
            "_kombu.binding_deadlines",
            "*celery.pidbox*",
        ),
        # It listens for Celery's remote control, and may not send any: that could stop other nodes.
        "(+subscribe +psubscribe +unsubscribe +punsubscribe {})".format(
            " ".join(f"&/{db}.celery.pidbox" for db in range(16))
        ),
        "(+publish &/*.celeryev/*)",
    ]


def _join(_name: str) -> list[str]:
    return [
        _allow("hget hexists", keys.CLUSTER, keys.NODES, keys.MEMBERS),
        _allow("xadd", keys.JOIN_EVENTS),
    ]


def rules(name: str, role: Role, hashed_password: str) -> list[str]:
    login = ["on", f"#{hashed_password}"]
    if role is Role.ADMIN:
        return [*login, "~*", "&*", "+@all"]
    selectors = {Role.USER: _user, Role.NODE: _node, Role.JOIN: _join}[role](name)
    return [*login, "resetchannels", *_SESSION.split(), f"(+publish &{keys.NOTIFY})", *selectors]


def reader_name(node: str) -> str:
    """No user or node can have such a name."""
    return f"{READER_PREFIX}{node}"


def reader_rules(hashed_password: str) -> list[str]:
    """For a credential that reads what every user may, and does nothing else."""
    return ["on", f"#{hashed_password}", "resetchannels", *_SESSION.split(), *_public()]


def first_acl_file(password: str) -> str:
    """The ACL file of a new server, in which the `default` user is the admin, with a password."""
    return f"user default {' '.join(rules('default', Role.ADMIN, password_hash(password)))}\n"
