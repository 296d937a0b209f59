"""Reading batch scripts. What Slurm also does is compared in `tests/slurm`."""

from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlsched import BadInput
from mlsched.slurm import flags, hostlist, own_options, reading, selectors, values
from mlsched.slurm.options import Options
from mlsched.slurm.translating import translate
from tests.scenario import node_spec

NODES = [
    node_spec("n1", 8, 4, labels={"gpu": "a100", "ib": "yes"}),
    node_spec("n2", 8, 4, labels={"features": "h100,nvlink", "partition": "big,debug"}),
]


@pytest.fixture
def parse(tmp_path):
    def parse(*directives, head="#!/bin/bash\n", encoding="utf-8", newline="\n"):
        text = head + "".join(f"#SBATCH {each}\n" for each in directives) + "true\n"
        (path := tmp_path / "job").write_text(text, encoding=encoding, newline=newline)
        assert reading.is_script(str(path))
        known = flags.flags_of("sbatch"), own_options.flags()
        return reading.parse(reading.read_file(str(path)), "job", *known, is_exact=False)

    return parse


@pytest.fixture
def read(parse):
    def read(*directives, origin="submit", nodes=(), **saved):
        return translate(origin, Options(parse(*directives, **saved).directives), "job", nodes, 1e9)

    return read


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *(("90", 5400), ("1:30", 90), ("1:02:03", 3723), ("100:00:00", 360_000)),
        *(
            ("2-1", 176_400),
            ("1-0:30", 88_200),
            ("1-0:0:5", 86_405),
            ("0", None),
            ("UNLIMITED", None),
        ),
    ],
)
def test_times_are_slurms(read, given, seconds):
    assert read(f"--time={given}").options.get("time") == seconds


@pytest.mark.parametrize(
    ("directives", "workers", "cpus", "gpus", "mem", "tasks"),
    [
        ("--gres=gpu:4", None, None, 4, None, 1),
        ("--gres=gpu:a100", None, None, 1, None, 1),
        ("--gres=gpu:1g.5gb:2 -c 3", None, 3, 2, None, 1),
        ("-N2 --gpus=8 --cpus-per-gpu=2 --mem-per-gpu=1G", 2, 8, 4, 4096, 2),
        ("-n 8 --ntasks-per-node=4 -c 2 --mem-per-cpu=1gb", 2, 8, 0, 8192, 8),
        ("-N 2-4 -n 3 --gpus-per-task=1", 2, 2, 2, None, 3),
        ("-N 4 -n 2", 2, 1, 0, None, 2),
        ("-G 2 --ntasks-per-gpu=2", None, 4, 2, None, 4),
        ("-n 4 --ntasks-per-gpu=2", None, 4, 2, None, 4),
        ("-n 40 -O -c 2", None, 2, 0, None, 40),
        ("--MEM = 2G --cpus-per-t=2", None, 2, 0, 2048, 1),
    ],
)
def test_resources_become_workers(read, directives, workers, cpus, gpus, mem, tasks):
    options, fields, *_ = read(directives)
    assert [options.get(name) for name in ("workers", "cpus", "gpus", "mem")] == [
        workers,
        cpus,
        gpus,
        mem,
    ]
    assert fields["script"].tasks == tasks


@pytest.mark.parametrize(
    ("directive", "saved", "cause"),
    [
        ("-J a", {"head": "My training job\n\n#!/bin/bash\n"}, "before the #! line"),
        ("-J a", {"encoding": "utf-16"}, "as UTF-8"),
        ("--hold \u2013mem=2G", {}, "begins with a dash"),
    ],
)
def test_what_would_need_a_guess_is_refused(read, directive, saved, cause):
    with pytest.raises(BadInput, match=cause):
        read(directive, **saved)


@pytest.mark.parametrize(
    "saved",
    [
        {"head": "\n#!/bin/bash\n"},
        {"encoding": "utf-8-sig"},
        {"newline": "\r\n"},
        {"newline": "\r"},
    ],
)
def test_a_script_reads_as_people_save_it(read, saved):
    assert read("-J a#b # it's a name", **saved) == read("-J a#b # it's a name")
    assert read("-J a#b # it's a name").options["name"] == "a#b"


@pytest.mark.parametrize(
    "directive",
    [
        *("--time=soon", "--mem=lots", "-c 0", "--gres=gpu:x:y", "--array=5-1", "--nodes=$N", "-t"),
        *(
            "-d afterok",
            "-d afterok:$JOB",
            "-d afterok:1?afterok:2,afterok:3",
            "-d after:1+5",
            "--container=x",
            "--cpus-per-tsak=2",
            "-C [a|b]",
            "-C a&",
            "--begin=never",
            "--signal=B:",
            "-w n[2-1]",
            "hetjob",
            "job-name=x",
        ),
        "-J a\0b",
    ],
)
def test_a_bad_directive_is_named_with_its_line(read, directive):
    with pytest.raises(BadInput, match="line 3"):
        read("-J fine", directive)


def test_a_script_past_the_limit_is_refused(read):
    with pytest.raises(BadInput, match="limit of 4M"):
        read("-J big", head="#SBATCH -H\n" + "#" * reading.MAX_BYTES + "\n")


def test_a_misspelt_directive_gets_a_hint(read):
    with pytest.raises(BadInput, match="did you mean --cpus-per-task"):
        read("--cpus-per-tsak=2")


def test_harmless_directives_and_gpus_that_do_not_divide_are_named(read):
    assert read("--mail-user=x", "-N 2", "--gpus=3").notes == [
        "job, line 2: ignored: --mail-user=x",
        "4 GPUs are booked, as all nodes get the same",
    ]


@pytest.mark.parametrize(
    ("flag", "allows"), [("--no-requeue", False), ("--requeue", True), ("-H", None)]
)
def test_only_requeue_allows_preemption(read, flag, allows):
    assert read(flag).options.get("preemptible") is allows


@pytest.mark.parametrize(
    ("directive", "chosen"),
    [
        *(("-p debug", "n2"), ("-p main", "n1 n2"), ("-p debug,other", "n2"), ("-C ib", "n1")),
        *(("-C a100|h100", "n1 n2"), ("-C h100,nvlink", "n2"), ("-C a100&nvlink", "")),
        *(("-C a100&nvlink|h100", "n2"), ("-C ib&(v100|a100)", "n1"), ("-x n[1,9]", "n2")),
        ("-C gpu=a100", "n1"),
    ],
)
def test_labels_are_partitions_and_features(read, directive, chosen):
    selector = read(directive, origin="sbatch", nodes=NODES).fields["selector"]
    assert [node.name for node in NODES if node.matches(selector)] == chosen.split()


@pytest.mark.parametrize(
    "directive", ["-p gpu", "-C v100", "-w n7", "--gres=tmp:9", "-L x", "-M other"]
)
def test_a_name_from_another_cluster_is_refused_by_sbatch_and_named_by_submit(read, directive):
    with pytest.raises(BadInput, match="line 2"):
        read(directive, origin="sbatch", nodes=NODES)
    found = read(directive, nodes=NODES)
    assert (found.fields["selector"], len(found.notes)) == ((), 1)


@pytest.mark.parametrize(
    ("directive", "workers", "apart"),
    [("-n 8", None, False), ("-n 9", 2, True), ("-G 6", 2, True), ("-N 3", 3, False)],
)
def test_a_job_takes_the_fewest_nodes_that_hold_it(read, directive, workers, apart):
    found = read(directive, nodes=NODES)
    assert (found.options.get("workers"), found.fields["apart"]) == (workers, apart)


def test_own_lines_give_own_options(parse):
    head = "#!/bin/sh\n#MLSCHED --stop target --target=-1 --no-preemptible --env A=1 --env B=2\n"
    assert own_options.of_lines(parse("-H", head=head).own) == {
        "stop": "target",
        "target": "-1",
        "preemptible": False,
        "env": ["A=1", "B=2"],
    }
    with pytest.raises(BadInput, match="line 2: --stop"):
        own_options.of_lines(parse("-H", head="#!/bin/sh\n#MLSCHED --stop soon\n").own)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            ("now+90", "03-04 12:01:30"),
            ("now-2days", "03-02 12:00:00"),
            ("noon", "03-04 12:00:00"),
        ),
        *(
            ("11:30", "03-05 11:30:00"),
            ("4:15 PM", "03-04 16:15:00"),
            ("tomorrow", "03-05 00:00:00"),
        ),
        *(("2031-07-08", "07-08 00:00:00"), ("2031-07-08T09:10", "07-08 09:10:00")),
        *(
            ("07/08", "07-08 00:00:00"),
            ("07/08/31-09:10", "07-08 09:10:00"),
            ("0708", "07-08 00:00:00"),
        ),
    ],
)
def test_moments_are_slurms(text, expected):
    at = values.moment(text, datetime(2031, 3, 4, 12).timestamp(), ahead=True)
    assert f"{datetime.fromtimestamp(at)}" == f"2031-{expected}"


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.from_regex(r"(a|b-|10\.0\.0\.|a1x)(0?[0-9]|09[89]|10[01]?)?", fullmatch=True)))
def test_a_host_list_gives_back_its_names_in_order(names):
    assert hostlist.expand(hostlist.compress(names)) == names


@pytest.mark.parametrize("text", ["a[1-999999999]", "a[1-999][1-999]", "a[", "a[x]"])
def test_a_bad_host_list_is_refused(text):
    with pytest.raises(ValueError, match=r"expected|bad range"):
        hostlist.expand(text)


def test_an_intricate_constraint_is_refused():
    with pytest.raises(ValueError, match="intricate"):
        selectors.constraint("|".join(["(a&b&c)"] * 9))
