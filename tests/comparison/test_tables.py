import csv
import io
from types import SimpleNamespace

import pytest
from mlflow.entities import Metric, Param, Run, RunData, RunInfo, RunTag

from fedct.comparison import report, tables
from fedct.comparison.from_mlflow import read_study
from fedct.comparison.results import SiteResults, worst_site
from fedct.federation.messages import Compared
from fedct.reports.page import html_page
from fedct.reports.spreadsheet import csv_file


def model(psnr, **margins_db):
    return Compared(psnr=psnr, ssim=0.9, rmse=10, margins_db=margins_db)


def site(name, alone, federated, window_hu=(-1000, 1000), visitors=None, **more):
    scores = {"input": model(30), "alone": model(alone), "federated": model(federated, alone=0.3)} | more
    return SiteResults(name, True, 5, window_hu, scores, visitors or {})


def test_the_verdict_is_of_the_model_in_use_and_follows_its_interval():
    sites = [
        site("ahead", 34, 35),
        site("level", 34, 34.2),
        site("behind", 35, 34),
        site("rescued", 35, 33, calibrated=model(36, alone=0.3)),
        SiteResults("silent", True),
    ]
    cells = [row[-1] for row in tables.sites_table(sites).rows[1:]]
    assert list(map(str, cells)) == ["+1.00 ± 0.30", "+0.20 ± 0.30", "-1.00 ± 0.30", "+1.00 ± 0.30", "-"]
    assert [cell.verdict for cell in cells[:4]] == ["good", None, "bad", "good"]
    assert "better at 2, worse at 1, undecided at 1" in str(tables.findings(sites)[0])
    assert worst_site(sites, "alone")[0] == worst_site(sites, "input")[0] == "behind"


def test_a_site_in_another_window_is_named_and_never_ranked():
    sites = [site("a", 34, 35), site("b", 34, 36), site("narrow", 40, 20, (-160, 240))]
    assert worst_site(sites, "alone")[0] == "a"
    assert "narrow in [-160, 240] HU" in tables.sites_caption(sites)


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", '=HYPERLINK("x")', r"$\frac{$"])
def test_a_sites_name_stays_text(name):
    sites = [site(name, 34, 35), site("b", 34, 36, visitors={name: model(33)})]
    page = html_page("", [report.section("corediff", sites, report.chart(sites))]).decode()
    assert "<script" not in page
    rows = list(csv.reader(io.StringIO(csv_file(tables.spreadsheet_rows({"m": sites})).decode("utf-8-sig"))))
    expected = f"'{name}" if name.startswith("=") else name
    assert rows[1][1] == rows[-1][7] == expected and {len(row) for row in rows} == {len(rows[0])}
    assert tables.matrix_table(sites).rows[1] == [name, "-1.00", "-3.00"]


def test_a_finished_study_shows_no_score_of_an_earlier_model():
    def run(tags, params=(), metrics=()):
        info = RunInfo("1", "0", "", "FINISHED", 0, 0, "active", run_name="study 001")
        return Run(
            info,
            RunData(list(metrics), [Param(*one) for one in params], [RunTag(*one) for one in tags.items()]),
        )

    def scored_at(step):
        names = ["patients", *(a + b for a in ("", "input_") for b in ("psnr", "ssim", "rmse"))]
        tags = {"fedct.site": f"at-{step}", "window_hu": "-1000 to 1000"}
        return run(tags, metrics=[Metric(f"corediff/{name}", 3, 0, step) for name in names])

    parent = run({"fedct.study": "a"}, [("corediff.preset", "tiny"), ("corediff.rounds", "2")])
    answers = iter([[parent], [scored_at(1), scored_at(2)]])
    study = read_study(SimpleNamespace(search_runs=lambda *_, **__: next(answers)), "0", None)
    assert [bool(one.scores) for one in study.methods["corediff"]] == [False, True]
