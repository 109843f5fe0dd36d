"""Time a good update of a daemon on 1,000 nodes, with and without waves. The soaks take no time."""

from functools import partial

from bench.contest import NO_STARTUP_TAINT, STOCK, TIMEOUT, in_turn, ready_node, timed
from bench.figures import Figure
from everynode.model.rollouts import ROLLOUT_STATE, SOAK, WAVES
from everynode.sandbox import manifests
from everynode.sandbox.cluster import Sandbox, in_place_of_stock
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from everynode.sandbox.waiting import wait_for

BESIDE, IN_PLACE = "beside the stock controller", "with everynode's controller"


def agent(sandbox):
    return sandbox.get("DaemonSet", "agent")


def is_rolled_out(sandbox, nodes):
    daemonset = agent(sandbox)
    status = daemonset["status"]
    counts = status.get("updatedNumberScheduled"), status.get("numberAvailable")
    return status.get("observedGeneration") == daemonset["metadata"]["generation"] and counts == (
        nodes,
        nodes,
    )


def install_daemon(sandbox, nodes):
    """Bring the daemon up without rate limits, since that part is not timed."""
    sandbox.add_nodes(ready_node(f"node-{number}") for number in range(nodes))
    sandbox.control.start_controllers(WORKLOAD_CONTROLLERS, lifted=True)
    sandbox.control.start_scheduler(lifted=True)
    strategy = {"rollingUpdate": {"maxUnavailable": "10%"}}
    daemonset = manifests.workload("DaemonSet", "agent", manifests.pod_spec(100), updateStrategy=strategy)
    daemonset["metadata"]["annotations"] = {WAVES: "2,10%,50%", SOAK: "0s"}
    sandbox.create(daemonset)
    wait_for(partial(is_rolled_out, sandbox, nodes), "the daemon to be Ready", TIMEOUT)
    sandbox.control.stop("kube-controller-manager")
    sandbox.control.stop("kube-scheduler")


def start(sandbox, side):
    """Start one side with its default rate limits, and wait until it has started a pod of its own."""
    if side == IN_PLACE:
        sandbox.everynode(*in_place_of_stock(("daemonset", "scheduler", "rollout")))
    else:
        sandbox.control.start_controllers(WORKLOAD_CONTROLLERS)
        sandbox.control.start_scheduler()
    if side == BESIDE:
        sandbox.everynode("--components", "rollout")
    spec = {**manifests.pod_spec(1), "nodeSelector": {"kubernetes.io/hostname": "node-0"}}
    sandbox.create(manifests.workload("DaemonSet", "warm-up", spec))
    wait_for(lambda: sandbox.get("DaemonSet", "warm-up")["status"]["numberReady"], "the side to start")
    if side != STOCK:
        wait_for(lambda: ROLLOUT_STATE in agent(sandbox)["metadata"]["annotations"], "the opt-in")


def update(sandbox, nodes):
    sandbox.patch("DaemonSet", "agent", manifests.image_patch("example.test/app:2"), how="strategic")
    wait_for(partial(is_rolled_out, sandbox, nodes), "the update", TIMEOUT)


def run_round(side, nodes):
    with Sandbox(controllers=(), api_server_flags=NO_STARTUP_TAINT) as sandbox:
        install_daemon(sandbox, nodes)
        start(sandbox, side)
        return timed(sandbox, partial(update, sandbox, nodes))


def run(scale, rounds):
    nodes = max(10, round(1000 * scale))
    stock, *staged = in_turn(rounds, partial(run_round, nodes=nodes), (STOCK, BESIDE, IN_PLACE))
    figures = []
    for side, ours in zip((BESIDE, IN_PLACE), staged, strict=True):
        figures += [
            Figure(
                f"Update of {nodes:,} nodes, {side}", "s", ours.seconds, STOCK, stock.seconds, at_most=1.2
            ),
            Figure("Its API writes, with refused ones", "", ours.writes, STOCK, stock.writes),
        ]
    return figures
