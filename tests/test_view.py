import html
import json
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest

import jaxmcts
from jaxmcts.games import ConnectFour, Pig

MARKUP = '</script><img src=x onerror="document.title=1"><!--&amp;{{tree}}'


class Marked(ConnectFour):
    """Connect-4 whose every text looks like HTML."""

    def format_move(self, action):
        return f"{action}{MARKUP}"

    def render(self, state):
        return f"{MARKUP}\n{super().render(state)}"


def search(method, game, shape=(), **options):
    def run(key):
        roots = jax.tree.map(lambda x: jax.lax.broadcast(x, shape), game.init(key))
        return method(game, jaxmcts.rollout_evaluator(game), roots, key, **options)

    return jax.jit(run)(jax.random.key(0))


def data_of(page):
    data = json.loads(re.search(r'id="tree">(.*?)</script>', page)[1])
    return data | {"move": [None, *(data["names"][index] for index in data["move"][1:])]}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    result = search(jaxmcts.puct, ConnectFour(), num_simulations=10_500)
    path = tmp_path_factory.mktemp("view") / "tree.html"
    page = jaxmcts.view_tree(Marked(), result, path, title=MARKUP)
    assert path.read_text("utf-8") == page
    return jax.device_get(result), page


def test_the_page_holds_the_search_and_nothing_from_outside(large):
    result, page = large
    data = data_of(page)
    assert len(data["parent"]) == result.tree.size >= 10_000
    assert len(page) < 5e6
    assert not re.search(r"https?:|<link|<img|url\(", page)
    for node in np.flatnonzero(np.equal(data["parent"], 0)):
        action = int(data["move"][node][0])
        assert data["visits"][node] == result.visit_count[action]
        assert data["value"][node] == pytest.approx(result.q_value[action], abs=1e-4)
        assert data["prior"][node] == pytest.approx(1 / 7, abs=1e-4)
        assert data["board"][node].splitlines()[6].split().index("X") == action
    line = jaxmcts.principal_variation(result).tolist()
    assert [int(data["move"][node][0]) for node in data["line"][1:]] == line[: line.index(-1)]


def test_one_tree_of_a_batch_with_chance():
    game = Pig()
    result = search(jaxmcts.rmcts, game, (2, 2), num_simulations=50)
    data = data_of(jaxmcts.view_tree(game, result, index=(1, 0)))
    assert data["value"][0] == pytest.approx(float(result.value[1, 0]), abs=1e-4)
    faces = [node for node, parent in enumerate(data["parent"]) if parent == 1]
    assert sorted(data["move"][node] for node in faces) == [f"die {k}" for k in range(1, 7)]
    assert {data["prior"][node] for node in faces} == {0.1667}
    unnamed = type("Unnamed", (Pig,), {"format_outcome": None})()
    data = data_of(jaxmcts.view_tree(unnamed, result, index=(1, 0)))
    assert sorted(data["move"][node] for node in faces) == [f"outcome {k}" for k in range(6)]
    for index in (0, (0, 2)):
        with pytest.raises(ValueError, match=r"no tree in a batch of shape \(2, 2\)"):
            jaxmcts.view_tree(game, result, index=index)


CLICKS = """<script>
const levels = () => [...document.querySelectorAll(".level")];
const look = () => levels().map((level) => [...level.querySelectorAll(".node")].map((card) => ({
  node: Number(card.dataset.node),
  open: card.hasAttribute("aria-current"),
  move: card.querySelector(".move").textContent,
  board: card.querySelector(".board").textContent,
  facts: [...card.querySelectorAll(".fact")].map((fact) => fact.textContent),
})));
const seen = { title: document.title, elements: document.querySelectorAll("*").length };
seen.start = look();
const other = levels()[1].querySelectorAll(".node")[3];
other.click();
seen.unfolded = look();
other.click();
seen.folded = look();
document.querySelector("#line button:last-child").click();
seen.line = look();
seen.images = document.images.length;
document.body.appendChild(document.createElement("output")).textContent = JSON.stringify(seen);
</script>"""


def test_a_browser_unfolds_ten_thousand_nodes_and_shows_labels_as_text(large, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if browser is None:
        pytest.skip("Chromium is not installed")
    data, path = data_of(large[1]), tmp_path / "tree.html"
    path.write_text(large[1] + CLICKS, "utf-8")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}/profile", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", dom)[1]))

    def opened(levels):
        return [card["node"] for level in levels for card in level if card["open"]]

    assert (seen["title"], seen["images"]) == (MARKUP, 0)
    assert seen["elements"] < 10_000
    assert opened(seen["start"]) == data["line"][:13]
    assert opened(seen["line"]) == data["line"]
    assert (opened(seen["folded"]), len(seen["folded"])) == ([0], 2)
    _, other = opened(seen["unfolded"])
    assert other == seen["start"][1][3]["node"]
    children = [node for node, parent in enumerate(data["parent"]) if parent == other]
    assert sorted(card["node"] for card in seen["unfolded"][2]) == children != []
    for card in seen["unfolded"][2]:
        node = card["node"]
        assert (card["move"], card["board"]) == (data["move"][node], data["board"][node])
        assert card["facts"][:2] == [f"visits{data['visits'][node]:,}", "prior14.3%"]
