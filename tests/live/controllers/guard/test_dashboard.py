"""The dashboard's queries, in a real Prometheus that scrapes a real guard."""

from tests.live.controllers.guard.steps import NOBODY, REFUSALS, bind, hold_room, is_held_back, waiting
from tests.support import objects
from tests.support.dashboard import QUERIES, evaluate
from tests.support.plane import eventually
from tests.support.processes import metric
from tests.support.prometheus import prometheus


def test_a_node_that_the_guard_saves_shows_once_and_every_query_finds_its_metrics(plane, release):
    guard = release.run("--max-hold=1h")
    with prometheus(scrape=[f"127.0.0.1:{guard.port}"]) as request:

        def shown(title):
            return evaluate(request, *QUERIES[title])

        eventually(lambda: shown("Nodes saved"), [0])
        hold_room(plane)
        web = waiting(plane, "web", "2")
        eventually(lambda: is_held_back(plane, web))
        assert "is held for DaemonSet" in bind(plane, web)
        assert "is held for DaemonSet" in bind(plane, web)
        eventually(lambda: metric(guard, REFUSALS, reason="held"), 2)
        assert metric(guard, "everynode_guard_saved_nodes_total") == 0

        assert bind(plane, plane.pods("app=logs")[0]) == ""
        eventually(lambda: shown("Nodes saved"), [1])

        plane.create(objects.daemonset("large", cpu="3", schedulerName=NOBODY))
        queries = [query for panel in QUERIES.values() for query in panel]
        eventually(lambda: [query for query in queries if not evaluate(request, query)], [])
