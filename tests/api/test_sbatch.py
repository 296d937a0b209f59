import pytest

from mlsched import BadInput
from mlsched.slurm.reading import is_script
from mlsched.slurm.translating import translate


@pytest.fixture
def read(tmp_path):
    def read(*directives, head="#!/bin/bash\n", encoding="utf-8"):
        text = head + "".join(f"#SBATCH {each}\n" for each in directives) + "true\n"
        (path := tmp_path / "job").write_text(text, encoding=encoding)
        assert is_script(path)
        return translate(path)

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
        ("-J a", {"encoding": "utf-16"}, "not UTF-8"),
        ("--hold \u2013mem=2G", {}, "begins with a dash"),
    ],
)
def test_what_would_need_a_guess_is_refused(read, directive, saved, cause):
    with pytest.raises(BadInput, match=cause):
        read(directive, **saved)


@pytest.mark.parametrize("saved", [{"head": "\n#!/bin/bash\n"}, {"encoding": "utf-8-sig"}])
def test_a_script_reads_as_people_save_it(read, saved):
    assert read("-J a#b # it's a name", **saved) == read("-J a#b # it's a name")
    assert read("-J a#b # it's a name").options["name"] == "a#b"


@pytest.mark.parametrize(
    "directive",
    [
        *("--time=soon", "--mem=lots", "-c 0", "--gres=gpu:x:y", "--array=5-1", "--nodes=$N", "-t"),
        *("-d afterok", "-d afterok:$JOB", "-d afterok:1?afterok:2", "hetjob", "job-name=x"),
        "-J a\0b",
    ],
)
def test_a_bad_directive_is_named_with_its_line(read, directive):
    with pytest.raises(BadInput, match="line 3"):
        read("-J fine", directive)


def test_a_script_past_the_limit_is_refused(read):
    with pytest.raises(BadInput, match="100,000 bytes"):
        read("-J big", head="#" * 100_000 + "\n")


def test_a_misspelt_directive_and_gpus_that_do_not_divide_are_named(read):
    assert read("--cpus-per-tsak=2", "--mail-user=x", "-N 2", "--gpus=3").notes == [
        "ignored on line 2: --cpus-per-tsak=2; did you mean --cpus-per-task?",
        "ignored on line 3: --mail-user=x",
        "line 5, --gpus=3: 4 are booked, as all nodes get the same",
    ]


def test_no_requeue_overrides_a_clusters_default(tmp_path):
    (path := tmp_path / "job.sbatch").write_text("#!/bin/sh\n#SBATCH --no-requeue --time 5\ntrue\n")
    found = translate(path)
    assert (found.options["preemptible"], found.options["time"], found.notes) == (False, 300, [])
