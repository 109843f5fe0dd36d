"""What must hold at every write of the workload controllers. None of it shares logic with the planners."""

from collections import defaultdict

import msgspec

from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT, DESIRED_REPLICAS, PROGRESSING, REPLICASET, number_in
from everynode.model.pods import POD
from everynode.reconcile.actions import Create, Delete
from tests.simulation.rooms import wants
from tests.simulation.user import WEB, image_of


class Web:
    """The Deployment, as its user sees it."""

    def __init__(self, world):
        self._world = world

    @property
    def deployment(self):
        return self._world.truth.table(DEPLOYMENT)[WEB]

    @property
    def sets(self):
        return list(self._world.truth.owned_by(REPLICASET, self.deployment))

    @property
    def current(self):
        return next((each for each in self.sets if image_of(each) == image_of(self.deployment)), None)

    @property
    def verdict(self):
        return self.deployment.condition(PROGRESSING)

    def pods(self, replicaset):
        return [pod for pod in self._world.truth.owned_by(POD, replicaset) if pod.active]

    def available(self, replicaset):
        wait, now = self.deployment.min_ready_seconds, self._world.now
        return sum(pod.available(wait, now) for pod in self.pods(replicaset))

    @property
    def reported(self):
        """Whether every status, size and note of a size describes the present."""
        deployment = self.deployment
        return deployment.observed_generation == deployment.generation and all(
            each.observed_generation == each.generation
            and each.replicas == each.counts.replicas == len(self.pods(each))
            and each.counts.available_replicas == self.available(each)
            and (not each.replicas or number_in(each, DESIRED_REPLICAS) == deployment.replicas)
            for each in self.sets
        )


class DeploymentInvariants:
    """A planner may act on any spec that it could still be seeing, so the loosest of those is the bound."""

    def __init__(self, world, process, faults):
        self._world, self._process, self._faults, self._web = world, process, faults, Web(world)
        self._specs, self._overtaken = [self._web.deployment], False
        """Whether a pod failed, or became available just as its set shrank, before a status could say so."""
        self._available_when_shrunk = {}
        world.truth.subscribe(DEPLOYMENT, self._on_deployment)
        world.truth.subscribe(REPLICASET, self._on_replicaset)
        world.truth.subscribe(POD, self._on_pod)

    def tighten(self):
        """Once the controllers have caught up, older specs and older surprises excuse nothing."""
        if self._process.idle and self._web.reported:
            self._specs, self._overtaken = [self._web.deployment], False

    def _only_rolled(self):
        """Scaling follows the count, and no budget."""
        return len({spec.replicas for spec in self._specs}) == 1 and not any(s.paused for s in self._specs)

    def _check_floor(self, available):
        floor = min(spec.floor for spec in self._specs)
        excused = self._overtaken or self._faults.blur(self._web.deployment)
        assert excused or available >= floor, f"availability: {available} left, below {floor}"

    def _on_replicaset(self, old, new):
        if new is None or self._world.author != "deployment":
            return
        web, before = self._web, old.replicas if old else 0
        if new.replicas > before and len({spec.replicas for spec in self._specs}) == 1:
            total, ceiling = sum(each.replicas for each in web.sets), max(s.ceiling for s in self._specs)
            assert total <= ceiling, f"surge: sizes add up to {total}, above {ceiling}"
        if new.replicas < before:
            self._available_when_shrunk[new.uid] = new.counts.available_replicas
        scaled = old is not None and number_in(old, DESIRED_REPLICAS) != number_in(new, DESIRED_REPLICAS)
        rolling = not scaled and not any(spec.paused or spec.recreate for spec in self._specs)
        if rolling and new.replicas < min(before, web.available(new)):
            self._overtaken |= new.counts.available_replicas < web.available(new)
            self._check_floor(sum(min(each.replicas, web.available(each)) for each in web.sets))

    def _on_pod(self, old, new):
        web = self._web
        if (old or new).labels.get("app") != "web":
            return
        if self._world.author != "replicaset":
            self._overtaken |= bool(
                old and old.active and not (new and new.active and new.ready >= old.ready)
            )
        elif old is None and self._world.revived:
            return
        elif old is None and web.deployment.recreate:
            pods = self._world.truth.pods.values()
            owners = {pod.owner.uid for pod in pods if pod.labels.get("app") == "web" and not pod.terminal}
            assert len(owners) == 1, "overlap: Recreate runs two revisions at once"
        elif old is None and self._only_rolled():
            total, ceiling = sum(len(web.pods(each)) for each in web.sets), self._specs[0].ceiling
            assert total <= ceiling, f"surge: {total} pods, above {ceiling}"
        elif old is not None and self._only_rolled() and not web.deployment.recreate:
            served = old.active and old.available(web.deployment.min_ready_seconds, self._world.now)
            if served:
                owner = self._world.truth.owner_of(old, REPLICASET)
                self._overtaken |= web.available(owner) >= self._available_when_shrunk[owner.uid]
                self._check_floor(sum(map(web.available, web.sets)))

    def _on_deployment(self, old, new):
        if self._world.author is None:
            if new.generation != old.generation:
                self._specs.append(new)
            return
        if new.observed_generation != new.generation:
            return
        verdict, counts = new.condition(PROGRESSING), new.counts
        cannot_run = new.replicas and "bad" in image_of(new)
        kubectl_passes = (
            new.replicas <= counts.updated_replicas == counts.replicas <= counts.available_replicas
        )
        assert not (cannot_run and kubectl_passes), f"false success: {counts}"
        if verdict.reason == "NewReplicaSetAvailable":
            current = self._web.current
            assert current and f'"{current.name}"' in verdict.message, f"false success: {verdict.message}"
            stands = old.condition(PROGRESSING) == verdict and old.annotations == new.annotations
            assert stands or not cannot_run, f"false success: {verdict.message}"


def _serves(cluster, daemonset, node, now):
    pods = cluster.daemon_pods(daemonset, node)
    return any(pod.active and pod.available(daemonset.min_ready_seconds, now) for pod in pods)


class DaemonSetInvariants:
    """An update keeps to its budget, counting what we did ourselves and what our cache showed of the rest."""

    def __init__(self, world, process, faults):
        self._world, self._truth, self._faults = world, world.truth, faults
        self._known_down = {}
        """By the pod that we set out to delete: our cache's nodes without the daemon, and all its nodes."""
        self._taken_down = defaultdict(set)
        self._ever_ready = defaultdict(set)
        """The nodes on which a DaemonSet's image has been Ready."""
        self._most_nodes = 0
        self._surged = {}
        """By name, for a pod made beside one that our cache showed as available: the eligible nodes."""
        process.on_send.append(self._on_send)
        world.truth.subscribe(POD, self._on_pod)
        world.truth.subscribe(DAEMONSET, self._on_daemonset)

    def _on_send(self, life, author, action):
        cache = life.cluster
        self._most_nodes = max(self._most_nodes, len(cache.nodes))
        if author != "daemonset" or not isinstance(action, Create | Delete) or action.kind is not POD:
            return
        pod = action.target if isinstance(action, Delete) else POD.decode(msgspec.json.encode(action.body))
        if (daemonset := cache.owner_of(pod, DAEMONSET)) is None:
            return
        eligible = {node.name for node in cache.nodes.values() if wants(daemonset, node) and not node.taints}
        down = {name for name in eligible if not _serves(cache, daemonset, name, self._world.now)}
        serving = pod.target in eligible - down
        if isinstance(action, Delete):
            self._known_down.setdefault(pod.uid, (down, eligible) if serving and pod.ready else None)
        else:
            self._surged.setdefault(pod.name, eligible if serving else ())

    def _on_pod(self, old, new):
        pod = new or old
        if (daemonset := self._truth.owner_of(pod, DAEMONSET)) is None:
            return
        if new and new.ready:
            self._ever_ready[daemonset.uid, new.requirements.images[0]].add(new.node)
        if self._world.author != "daemonset":
            return
        if isinstance(self._world.action, Create):
            self._check_creation(daemonset, new)
        elif old.active and old.available(daemonset.min_ready_seconds, self._world.now):
            self._check_deletion(daemonset, old)

    def _check_creation(self, daemonset, pod):
        if self._world.revived:
            return
        live = [each for each in self._truth.daemon_pods(daemonset, pod.target) if each.active]
        twins = [each for each in live if each.requirements is pod.requirements]
        assert len(twins) == 1, f"duplicate: {[each.name for each in twins]} on {pod.target}"
        assert daemonset.surges or len(live) == 1, (
            f"duplicate: {[each.name for each in live]} on {pod.target}"
        )
        if len(live) > 1 and not self._faults.blur(daemonset):
            pairs = [name for name in sorted(self._surged[pod.name]) if self._is_surging(daemonset, name)]
            surge, _ = daemonset.update_budgets(self._most_nodes)
            assert len(pairs) <= surge, f"daemon surge: {pairs} each have a second pod"

    def _is_surging(self, daemonset, node):
        live = [pod for pod in self._truth.daemon_pods(daemonset, node) if pod.active]
        awaited = [pod for pod in live if self._surged.get(pod.name) and not pod.ready]
        return awaited and any(pod.ready for pod in live)

    def _check_deletion(self, daemonset, pod):
        if self._known_down[pod.uid] is None or self._faults.blur(daemonset):
            return
        (known_down, eligible), now = self._known_down[pod.uid], self._world.now
        taken_down = self._taken_down[daemonset.uid]
        taken_down.difference_update(
            [name for name in taken_down if _serves(self._truth, daemonset, name, now)]
        )
        taken_down.add(pod.node)
        down = [
            name
            for name in sorted((taken_down | known_down) & eligible)
            if name in self._truth.nodes
            and wants(daemonset, self._truth.nodes[name])
            and not _serves(self._truth, daemonset, name, now)
        ]
        _, unavailable = daemonset.update_budgets(self._most_nodes)
        if daemonset.surges:
            replaced = any(
                each.ready for each in self._truth.daemon_pods(daemonset, pod.node) if each.uid != pod.uid
            )
            assert replaced or pod.node not in down, f"daemon availability: {pod.name} has no replacement"
        else:
            assert len(down) <= unavailable, f"daemon availability: {down} all lack {daemonset.name}"

    def _on_daemonset(self, old, new):
        if (
            self._world.author == "daemonset"
            and new.observed_generation == new.generation
            and new.counts.complete
        ):
            ready = self._ever_ready[new.uid, image_of(new)]
            assert len(ready) >= new.counts.desired_number_scheduled, f"false daemon success: {new.counts}"
