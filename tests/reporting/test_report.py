import math
import re
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import overbrim
from tests.support.training import STREAMED, adamw, prepare
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device
NASTY = '<script>alert("x")</script>&'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def step():
    model = type(NASTY, (nn.Sequential,), {})()
    model.add_module(NASTY, nn.Linear(4, 4))
    _, optimizer = prepare(model, adamw(model), **STREAMED)

    def step():
        loss = model(torch.ones(4, device=device())).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step.model = model
    return step


def test_page_shows_the_run_and_keeps_names_as_text(step, tmp_path):
    with overbrim.report(step.model, tmp_path / "run.html") as report:
        for _ in range(5):
            report.log(step())
        report.log(float("nan"))
    page = Page(tmp_path / "run.html")
    assert f"{NASTY}5 steps" in page.text and f"{NASTY}.weight" in page.text
    assert not any(tag in ("script", "link", "img") for tag, _ in page.tags)
    curves = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"]
    heights = [float(point.split(",")[1]) for point in curves[0][:-1]]
    assert len(heights) == 5 and heights == sorted(heights)  # It falls, and SVG counts downwards.
    assert len(curves) >= 3
    assert sum(map(int, re.findall(r"ms \((\d+)%\)", page.text))) == pytest.approx(100, abs=2)


@pytest.mark.parametrize(
    "losses",
    [
        [1e30],
        [-1e30] * 3,
        [0.0, 0.0],
        [sys.float_info.max] * 2,
        [-sys.float_info.max, 0.0, sys.float_info.max],
        [0.0, 5e-324],
        [1e30, math.nextafter(1e30, math.inf)],
        [math.nan, math.inf, -math.inf],
        [math.nan] * 2001 + [2.0],
    ],
)
def test_any_losses_are_drawn_inside_the_chart(step, tmp_path, losses):
    with overbrim.report(step.model, tmp_path / "run.html") as report:
        for loss in losses:
            report.log(loss)
    page, finite = Page(tmp_path / "run.html"), list(filter(math.isfinite, losses))
    (curve,) = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"]
    points = [tuple(map(float, point.split(","))) for point in curve[:-1]]
    assert len(points) == len(finite)
    assert all(0 < x < 860 and 0 < y < 260 for x, y in points)
    heights = [y for _, y in points]
    assert heights == sorted(heights, reverse=True) and len(set(heights)) == len(set(finite))
    assert 1 <= sum(tag == "path" for tag, _ in page.tags) <= 6
    assert (f"{len(losses) - len(finite)} of {len(losses)}" in page.text) == (finite != losses)


def test_a_second_report_on_one_model_is_refused(step, tmp_path):
    with overbrim.report(step.model, tmp_path / "run.html"):
        with pytest.raises(overbrim.InvalidInput, match="already"):
            overbrim.report(step.model, tmp_path / "other.html").__enter__()
        step()
    assert "1 steps" in Page(tmp_path / "run.html").text
    assert not (tmp_path / "other.html").exists()


def test_page_is_written_after_an_error(step, tmp_path):
    with pytest.raises(KeyError), overbrim.report(step.model, tmp_path / "run.html"):
        raise KeyError
    assert "0 steps" in Page(tmp_path / "run.html").text


def test_bad_path_is_refused_before_training(step, tmp_path):
    with pytest.raises(overbrim.InvalidInput, match="writable folder"):
        overbrim.report(step.model, tmp_path / "missing" / "run.html").__enter__()


def test_phases_are_labelled_in_profiles(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
        step()
    names = {event.name for event in profile.events()}
    assert {f"overbrim.{phase}" for phase in ("forward", "fetch", "reduce", "update")} <= names
