"""Which Unix account is at the other end of a TCP connection within this machine."""

import os
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
#: From linux/inet_diag.h: a netlink header with `inet_diag_req_v2`; then the socket's two ends.
_QUESTION, _ENDS = struct.Struct("=IHH8xBB2xi"), struct.Struct("!HH16s16s4xq")
#: The kind of reply, and the owner and inode in `inet_diag_msg`.
_ANSWER = struct.Struct("=4xH74xII")

Address = tuple[str, int]


def is_trusted_account(peer: Address, own: Address) -> bool:
    """Whether the peer is a process of this account, or of root, who could read our files."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    hosts = (socket.inet_pton(family, end[0]) for end in (peer, own))
    ends = _ENDS.pack(peer[1], own[1], *hosts, -1)
    head = (_QUESTION.size + _ENDS.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_QUESTION.pack(*head, family, socket.IPPROTO_TCP, -1) + ends)
        kind, owner, inode = _ANSWER.unpack_from(kernel.recv(4096).ljust(_ANSWER.size))
    # A socket that has been closed has no inode, and is listed as root's.
    return kind == _SOCK_DIAG_BY_FAMILY and inode != 0 and owner in (0, os.geteuid())
