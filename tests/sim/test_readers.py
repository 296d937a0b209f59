import csv
import gzip
import io
import re
import shutil

import pytest

from mlsched.sim.readers import read_machines, read_trace, table
from tests.sim.runs import SAMPLES, command, jcts

TRACES = {
    "tiresias.csv": ",",
    "philly.csv": ",",
    "alibaba.csv": ",",
    "sacct.txt": "|",
    "gavel.trace": "\t",
    "workloads/pollux.csv": ",",
    "history.csv": ",",
}


def written(rows, separator, **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return text.getvalue().encode()


def decimal_commas(row):
    return [cell.replace(".", ",") if cell.replace(".", "", 1).isdigit() else cell for cell in row]


FORMS = {
    "BOM and CRLF": lambda rows, s: b"\xef\xbb\xbf" + written(rows, s),
    "tabs": lambda rows, s: written(rows, "\t"),
    "semicolons": lambda rows, s: written(map(decimal_commas, rows), ";"),
    "upper case": lambda rows, s: written(rows, s).upper(),
    "blank rows": lambda rows, s: written([r for row in rows for r in ([], row, [""] * 7)], s),
    "a title": lambda rows, s: b"Jobs, as of January\n\n" + written(rows, s),
    "quotes": lambda rows, s: written(rows, s, quoting=csv.QUOTE_ALL),
    "an extra column": lambda rows, s: written([[*row, "note"] for row in rows], s),
    "reordered": lambda rows, s: written(rows if s == "\t" else [r[::-1] for r in rows], s),
    "gzip": lambda rows, s: gzip.compress(written(rows, s)),
}


@pytest.fixture
def samples(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_as_people_save_it_gives_the_clean_result(name, samples, capsys):
    path, separator = samples / name, TRACES[name]
    rows = list(csv.reader(path.read_text().splitlines(), delimiter=separator))
    clean = command(capsys, path, "--cluster=1x4", "--policy=fifo,auto")
    for form, save in FORMS.items():
        path.write_bytes(save(rows, separator))
        assert command(capsys, path, "--cluster=1x4", "--policy=fifo,auto") == clean, form


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tiresias.csv", "50.5", "soon", "line 3: duration is 'soon': expected a number"),
        ("tiresias.csv", "50.5", "-1", "line 3: duration is '-1': expected a number from 0"),
        ("tiresias.csv", "50.5", "nan", "line 3: duration is 'nan': expected a finite"),
        ("tiresias.csv", "1,4,", "1,2.5,", "line 3: num_gpu is '2.5': expected a whole number"),
        ("tiresias.csv", ",vgg,10,1480", "", "line 4: duration is empty"),
        ("tiresias.csv", "1480", "1480,7", "line 4: 8 cells, and 7 columns"),
        ("tiresias.csv", "duration", "length", "line 1: a Tiresias file also needs duration"),
        ("tiresias.csv", "interval", "Duration", "line 1: the column duration is there twice"),
        (
            "philly.csv",
            "2030-01-13",
            "01/02/2030",
            "line 4: timestamp is '01/02/2030 23:58:32': the day",
        ),
        (
            "philly.csv",
            "2030-01-13 23:58:32",
            "47497.99",
            "line 4: timestamp is '47497.99': it looks",
        ),
        ("tiresias.csv", "3,3,", "Total,3,", "line 5: this looks like a row of totals"),
        ("philly.csv", "2030-01-13", "2030-13-01", "line 4: timestamp is"),
        ("alibaba.csv", "100,1200", "100,150", "line 3: deletion_time is before scheduled_time"),
        ("sacct.txt", "Submit", "Partition", "also needs Submit; make it with: sacct"),
        ("gavel.trace", "1000", "many", "line 1: total_steps is 'many'"),
        ("gavel.trace", "Gan", "Vae", "line 3: simulation_throughputs.json has no job type 'Vae'"),
        ("workloads/pollux.csv", "20,toy", "20,tyo", "line 3: no profile of 'tyo'"),
        ("history.csv", ",1,\n", ",2,\n", "line 2: a newer mlsched wrote it"),
        ("history.csv", "min_run", "min_rum", "line 3: unknown setting 'min_rum'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(name, old, new, message, samples, capsys):
    path = samples / name
    path.write_text(path.read_text().replace(old, new))
    assert message in command(capsys, path, "--cluster=1x4", status=2)


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("00:10:00", "-0:00:16", "1 unreadable row, as on line 4: Elapsed is '-0:00:16'"),
        ("|COMPLETED|cpu=2,mem=500M,node=1", "", "1 unreadable row, as on line 5: 8 cells"),
        ("|sweep|", "|two\nor three\nlines|", None),
        ("|sweep|", "|a gap\n\n|", None),
    ],
)
def test_an_odd_row_of_sacct_is_left_out_and_named(old, new, note, samples):
    (path := samples / "sacct.txt").write_text(path.read_text().replace(old, new))
    trace = read_trace(path)
    assert len(trace.jobs) == 3 - bool(note)
    named = [each for each in trace.notes if "unreadable" in each]
    assert [note in each for each in named] == [True] * bool(note)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"PK\x03\x04\0\0", "not a text file"),
        (b"a,b\n1,2\n", "not a known format"),
        (b"num_gpu,submit_time,duration\n", "no jobs"),
        (b"x" * 2000, "larger than the limit"),
        (gzip.compress(b"x" * 2000), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_trace_is_refused(content, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 1000)
    (tmp_path / "trace").write_bytes(content)
    assert message in command(capsys, tmp_path / "trace", "--cluster=1x4", status=2)


@pytest.mark.parametrize("spelling", [r"\3/\2/\1", r"\2/\3/\1", r"\3.\2.\1", r"\1/\2/\3"])
def test_dates_and_thousands_are_read_by_what_the_whole_file_shows(spelling, samples):
    text = (path := samples / "philly.csv").read_text().replace(",", ";").replace(".", ",")
    path.write_text(re.sub(r"(\d{4})-(..)-(..)", spelling, text.replace("2951,0", "2.951")))
    saved, clean = read_trace(path), read_trace(SAMPLES / "philly.csv")
    assert [job.submitted_at for job in saved.jobs] == [job.submitted_at for job in clean.jobs]
    assert jcts(saved, "9x4", "fifo") == [66.5, 2951, 86066]


def requests(name):
    jobs = read_trace(SAMPLES / name).jobs
    return [(j.spec.workers, j.spec.gpus, j.spec.cpus, j.spec.mem_mib) for j in jobs]


def test_slurm_jobs_become_a_worker_on_each_node_and_steps_do_not_count():
    trace = read_trace(SAMPLES / "sacct.txt")
    assert requests("sacct.txt") == [(1, 2, 8, 32768), (2, 2, 2, 768), (1, 0, 2, 500)]
    assert [job.spec.time_seconds for job in trace.jobs] == [2 * 86400, None, 3600]
    assert jcts(trace, "4x4", "fifo") == [90_000, 600, 30]
    assert trace.notes[0] == "left out 2 jobs with no start or no end"


def test_a_bar_in_a_slurm_name_and_gpus_that_do_not_divide(samples):
    text = (path := samples / "sacct.txt").read_text().replace("|sweep|", "|a|b|")
    path.write_text(text.replace("gres/gpu=4", "gres/gpu=5").replace("JobID", "JobIDRaw"))
    spec = read_trace(path).jobs[1].spec
    assert (spec.family, spec.total_gpus) == ("a|b", 5)


def test_pods_share_a_gpu_by_their_fractions():
    assert jcts(read_trace(SAMPLES / "alibaba.csv"), "1x4", "fifo") == [5000, 1000, 2000, 600]


def test_a_gavel_job_is_slower_across_nodes():
    trace = read_trace(SAMPLES / "gavel.trace")
    assert jcts(trace, "4x4", "fifo") == [100, 100, 100]
    assert jcts(trace, "4x2", "fifo") == [100, 200, 100]


def test_a_pollux_job_runs_at_its_step_time_over_its_gain():
    first, second, _ = jcts(read_trace(SAMPLES / "workloads/pollux.csv"), "4x4", "fifo")
    assert first == pytest.approx(2000 * 0.2)
    assert second == pytest.approx(1000 * 0.45 / 1.6 + 1000 * 0.45 / (4 / 1.75))


def test_both_kinds_of_cluster_file(tmp_path):
    (uniform := tmp_path / "a").write_text(
        "num_switch;num_node_p_switch;num_gpu_p_node;num_cpu_p_node;mem_p_node\r\n2;3;4;40;256"
    )
    (listed := tmp_path / "b").write_text("sn,cpu_milli,memory_mib,gpu\na,32000,1000,0\nb,8000,9,2")
    assert [m[1:4] for m in read_machines(uniform)] == [(4, 40, 256 * 1024)] * 6
    assert [m[1:4] for m in read_machines(listed)] == [(0, 32, 1000), (2, 8, 9)]
