"""The report in a browser, its text, and its figures."""

import base64
import gzip
import io
import re
import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from conftest import QUICK_OPTIONS, read_summary, read_tsv
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from test_analyze import save_maps, simulate_participants

from neurosvm.analysis.quality import MIN_RELATIVE_SPREADS, SessionQuality
from neurosvm.atlas import load_atlas
from neurosvm.images import Volume
from neurosvm.report.brain_figures import BrainMap, plot_brain_map
from neurosvm.report.export import figure_exporter
from neurosvm.report.quality import render_cohort_report
from neurosvm.report.viewer import build_viewer_data

ALL_IMAGES_ARE_DECODED = "[...document.images].every(image => image.naturalWidth > 0)"
PRINT_WIDTH_PIXELS = 718  # A4, with margins of 10 mm
LIST_CLIPPED_ELEMENTS = """[...document.querySelectorAll("html, .scroll, pre, figure")]
    .filter(element => element.checkVisibility() && element.scrollWidth > element.clientWidth + 1)
    .map(element => element.textContent.slice(0, 80))"""


@pytest.fixture
def open_report():
    """Open a report offline, and fail the test on any console message, script error, request or clipping."""
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not on the PATH")
    unexpected_events = []

    def record_request(request):
        if not (request.is_navigation_request() or request.url.startswith("data:")):
            unexpected_events.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, chromium_sandbox=False)
        page = browser.new_context(offline=True).new_page()
        page.on("console", lambda message: unexpected_events.append(message.text))
        page.on("pageerror", lambda error: unexpected_events.append(str(error)))
        page.on("request", record_request)

        def load_page(path):
            page.goto(path.as_uri())
            for media, width in (("print", PRINT_WIDTH_PIXELS), ("screen", 1280)):
                page.emulate_media(media=media)
                page.set_viewport_size({"width": width, "height": 900})
                assert page.evaluate(LIST_CLIPPED_ELEMENTS) == [], (path, media)
            return page

        yield load_page
        browser.close()
    assert unexpected_events == []


def test_tables_sort_and_the_viewer_reads_the_map(study, open_report):
    directory = study[1] / "group/group"
    assert (directory / "report.html").stat().st_size < 15e6
    page = open_report(directory / "report.html")
    assert page.evaluate(ALL_IMAGES_ARE_DECODED)
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    regions = page.locator("table", has_text="Mean rank").first
    for is_descending in (False, True):
        regions.get_by_text("Voxels").click()
        sizes = list(map(int, regions.locator("td:nth-child(7)").all_inner_texts()))
        assert len(sizes) == 117
        assert sizes == sorted(sizes, reverse=is_descending)

    readout = page.locator("#viewer output")
    cluster = read_tsv(directory / "clusters.tsv").iloc[0]
    page.locator("a[data-peak]").first.click()
    expect(readout).to_contain_text(
        f"MNI {cluster.peak_x:g}, {cluster.peak_y:g}, {cluster.peak_z:g} mm, {cluster.peak_region}."
    )
    axial = page.locator("#viewer canvas").last
    axial.click(position={"x": 0.3 * axial.bounding_box()["width"], "y": 200})
    expect(readout).to_contain_text("MNI -")
    position_mm = [*map(float, readout.inner_text().removeprefix("MNI ").partition(" mm")[0].split(",")), 1]
    image = nib.load(directory / "label-GM_stat-t_statmap.nii.gz")
    expected = image.get_fdata()[tuple(np.linalg.solve(image.affine, position_mm)[:3].round().astype(int))]
    assert float(readout.inner_text().split()[-1]) == pytest.approx(expected, abs=0.15, rel=0.05)
    page.locator("#viewer select").select_option("vbm-mask: GM weight")
    expect(readout).to_contain_text("Weight")


def test_the_journal_text_and_table_agree_with_the_files(study, open_report):
    directory = study[1] / "group/group"
    page = open_report(directory / "report.html")
    cluster = read_tsv(directory / "clusters.tsv").query("significant").iloc[0]
    model = read_summary(directory)["models"]["whole-brain"]
    low, high = model["intervals"]["balanced_accuracy"]
    paragraph = page.locator("#results-paragraph").inner_text()
    assert f"{cluster.volume_ml:.1f} ml ({cluster.direction}; peak at " in paragraph
    assert f"= {cluster.peak_t:.2f}; corrected p = {cluster.p_fwe:.3f})" in paragraph
    assert f"balanced accuracy of {model['balanced_accuracy']:.2f} (95% CI {low:.2f} to {high:.2f})" in paragraph
    cells = page.locator("#journal-table tr:has(td)").first.locator("td").all_inner_texts()
    assert cells[:2] + cells[4:7] == [
        cluster.peak_region,
        f"{cluster.voxels:,}",
        *(f"{cluster[f'peak_{axis}']:g}" for axis in "xyz"),
    ]
    assert f"is {low:.2f} to {high:.2f}, and chance is 0.50" in page.locator(".interval").first.inner_text()


def test_scans_are_reviewed_worst_first_and_marked_for_exclusion(study, open_report):
    page = open_report(study[1] / "quality.html")
    ratings = read_tsv(study[1] / "quality.tsv").set_index("participant_id")
    ids = [checkbox.input_value() for checkbox in page.locator("#review input").all()]
    assert sorted(ids) == sorted(ratings.index[ratings.gm_ml.notna()])
    for key in ("x", "ArrowDown", "ArrowDown", "x"):
        page.keyboard.press(key)
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text(ids[2])
    page.reload()
    expect(page.locator("#review output")).to_have_text("--exclude " + " ".join(sorted([ids[0], ids[2]])))
    open_report(study[1] / "sub-01/sub-01_quality.html")


def test_the_worst_scans_come_first():
    def build_quality(name, rating, z_score):
        session = SimpleNamespace(participant_id=name, session_id=None, rating=rating, failure=None, measures={})
        session.measures = dict.fromkeys(MIN_RELATIVE_SPREADS, 1.0)
        return SessionQuality(session, dict.fromkeys(MIN_RELATIVE_SPREADS, z_score), ("tiv",) * (abs(z_score) > 4))

    scans = [("e", "good", 1), ("d", "good", -2), ("c", "fair", 0), ("b", "poor", 1), ("a", "good", -6)]
    page = render_cohort_report([build_quality(*scan) for scan in scans], ["page.html"] * 5)
    assert re.findall(r'checkbox" value="(.)"', page) == list("abcde")


@pytest.mark.parametrize(
    "options",
    [
        "--target age --site site --harmonize combat --machine gp",
        "--target stage --groups I II III",
        "--formula group*age+site --name model",
        "--target group --normative control",
    ],
)
def test_each_kind_of_report_and_prediction_fits_the_screen_and_the_page(options, cli, open_report, tmp_path):
    table = simulate_participants(48).assign(stage=["I", "II", "III"] * 16, site=["A"] * 24 + ["B"] * 24)
    table.rename(columns={"vol_a": "vol_ctx_lh_caudalanteriorcingulate_thickness"}).to_csv(
        tmp_path / "all.csv", index=False
    )
    pd.read_csv(tmp_path / "all.csv")[:42].to_csv(tmp_path / "table.csv", index=False)
    status, output = cli(
        "analyze", tmp_path / "table.csv", tmp_path, "--features", "vol_*", "--permutations", 39, *options.split()
    )
    assert status == 0, output
    (report,) = tmp_path.glob("group/*/report.html")
    assert "The analysis included 42 participants" in open_report(report).locator("#results-paragraph").inner_text()
    for model in report.parent.glob("models/[tn]*"):
        assert cli("predict", model, tmp_path / "all.csv", tmp_path / model.name)[0] == 0
        page = open_report(tmp_path / model.name / "report.html")
        assert page.locator("img[alt='Each sample against the training samples']").count() == (model.name == "table")
    for path in sorted(report.parent.glob("deviations/*.html"))[:1]:
        open_report(path)


@pytest.mark.parametrize(
    "options",
    [
        "--target group --longitudinal",
        "--formula group*session_id --contrast group:session_id group --name model",
        "--formula group*age --where session_id=='pre' --name model",
        "--target age --where session_id=='pre'",
    ],
)
def test_each_kind_of_report_on_maps_fits_the_screen_and_the_page(options, cli, open_report, tmp_path):
    save_maps(tmp_path / "mri")
    baseline = simulate_participants()[["participant_id", "group", "age"]][:15]
    table = pd.concat([baseline.assign(session_id=name) for name in ("pre", "post")]).assign(scan=range(1, 31))
    table.to_csv(tmp_path / "table.csv", index=False)
    images = "--images", "mri/mwp1sub-{scan}_T1w.nii"
    status, output = cli("analyze", tmp_path / "table.csv", tmp_path, *images, "--permutations", 39, *options.split())
    assert status == 0, output
    page = open_report(next(tmp_path.glob("group/*/report.html")))
    assert page.evaluate(ALL_IMAGES_ARE_DECODED)
    paragraph = page.locator("#results-paragraph").inner_text()
    assert "15 participants" in paragraph
    assert ("in the units of age" in paragraph) == ("--target age" in options)


def test_a_null_result_is_stated_and_labels_are_escaped(cli, open_report, tmp_path):
    labels = ["</script><script>alert(1)</script>", "=$x^$ <img src=x>"]
    table = simulate_participants(40).assign(group=np.random.default_rng(0).permutation(labels * 20))
    table.rename(columns={"vol_a": "<b>$a^$"}).to_csv(tmp_path / "table.csv", index=False)
    assert cli("analyze", tmp_path / "table.csv", tmp_path, *QUICK_OPTIONS)[0] == 0
    page = open_report(tmp_path / "group/group/report.html")
    assert "There is no evidence that the features classify the groups" in page.locator(".overview").inner_text()
    assert set(page.locator("h1").inner_text().removeprefix("group: ").split(" against ")) == set(labels)
    assert page.evaluate(ALL_IMAGES_ARE_DECODED)
    expect(page.locator("table", has_text="Mean rank")).to_be_hidden()
    assert "on 39 permutations" in page.locator("#paragraph").inner_text()


@pytest.mark.parametrize(("permutation_count", "has_intervals"), [(0, False), (39, True)])
def test_the_text_agrees_with_the_intervals_and_counts(permutation_count, has_intervals, cli, tmp_path):
    is_patient = np.arange(30) % 2
    volume = 10 * is_patient + np.random.default_rng(0).normal(size=30)
    volume[0] += 10  # one control among the patients
    table = pd.DataFrame({"group": np.where(is_patient, "patient", "control"), "volume": volume})
    table.to_csv(tmp_path / "table.csv", index=False)
    options = "--target", "group", "--permutations", permutation_count
    assert cli("analyze", tmp_path / "table.csv", tmp_path, *options)[0] == 0
    page = (tmp_path / "group/group/report.html").read_text()
    assert ("Brackets after a score" in page) == has_intervals
    assert "1 feature; 1 training error." in page


def test_the_left_hemisphere_is_drawn_on_the_left():
    atlas = load_atlas()
    is_left = np.isin(atlas.labels.data, [label for label, name in enumerate(atlas.names) if name.endswith("_L")])
    brain_map = BrainMap(atlas.labels.with_data(is_left.astype("f4")), "x", is_mni=True)
    with figure_exporter() as exporter:
        figure = plot_brain_map(brain_map, glass_brain=True)
        glass_brain, slices, surfaces = (np.array(axes.images[0].get_array(), int) for axes in figure.axes[:3])
        exporter.export_png("left", figure)
    for panel in (np.split(slices, 7, axis=1)[3], surfaces, glass_brain[:, -glass_brain.shape[1] // 4 :]):
        red_counts = (panel[..., 0] > panel[..., 1] + 40).sum(axis=0)
        midline = len(red_counts) // 2
        assert red_counts[:midline].sum() > 4 * red_counts[midline:].sum()
    assert Image.open(io.BytesIO(exporter.files["left.png"])).info["dpi"] == pytest.approx((300, 300), abs=0.1)


def test_a_small_value_outside_mni_space_is_not_drawn_as_background():
    volume = Volume(np.array([[[0, 0.01, -0.01, 30]]], "f4"), np.eye(4))
    (layer,) = build_viewer_data([("t map", BrainMap(volume, "t", is_mni=False))], None)["layers"]
    assert np.frombuffer(gzip.decompress(base64.b64decode(layer["values"])), np.int8).tolist() == [0, 1, -1, 127]
