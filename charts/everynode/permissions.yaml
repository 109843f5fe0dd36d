# What each component may do across the cluster, as `resource.group: verbs`.
# templates/rbac.yaml adds what depends on names, and docs/permissions.md gives each permission's worst case.

# Sets of kinds that are listed and watched.
kinds:
  room:
    - nodes
    - pods
    - limitranges
    - daemonsets.apps
    - controllerrevisions.apps
    - runtimeclasses.node.k8s.io
    - priorityclasses.scheduling.k8s.io
    - nodepools.karpenter.sh
    - deviceclasses.resource.k8s.io
  refusals:
    - namespaces
    - resourcequotas
    - serviceaccounts
    - limitranges
    - runtimeclasses.node.k8s.io
    - priorityclasses.scheduling.k8s.io
  filters:
    - namespaces
    - persistentvolumeclaims
    - persistentvolumes
    - storageclasses.storage.k8s.io
    - csinodes.storage.k8s.io
    - csidrivers.storage.k8s.io
    - csistoragecapacities.storage.k8s.io
    - volumeattachments.storage.k8s.io
  namespaces: [namespaces]
  volumes: [persistentvolumeclaims, persistentvolumes]
  budgets: [poddisruptionbudgets.policy]
  events: [events]
  quotas: [resourcequotas]
  replicasets: [pods, replicasets.apps]
  deployments: [pods, replicasets.apps, deployments.apps]
  claims: [nodeclaims.karpenter.sh]
  nodeclasses: [ec2nodeclasses.karpenter.k8s.aws]

# A key with a colon applies only with that mode or launcher.
components:
  guard:
    watches: [room, namespaces, volumes, claims]
    gets: [nodes, pods]
    writes:
      pods/binding: [create]
  guard:mark:
    writes:
      nodes: [patch]
  status:
    watches: [room, events, deployments, claims]
    writes:
      daemonsets/status.apps: [patch]
      deployments/status.apps: [patch]
  repair:
    watches: [room, filters, budgets, replicasets]
    writes:
      nodes: [patch]
  repair:evict:
    writes:
      pods/eviction: [create]
  rollout:
    watches: [room]
    writes:
      pods: [delete]
      daemonsets/status.apps: [patch]
  rollout:undo:
    writes:
      daemonsets.apps: [patch]
  rightsize:
    watches: [room, filters, claims]
    writes:
      nodes: [patch]
      nodeclaims.karpenter.sh: [create, patch, delete]
      nodepools.karpenter.sh: [patch]
  daemonset:
    watches: [room, refusals, claims]
    gets: [daemonsets.apps]
    writes:
      pods: [create, patch, delete]
      controllerrevisions.apps: [create, patch, delete]
      daemonsets/status.apps: [patch]
      daemonsets/finalizers.apps: [update]
  replicaset:
    watches: [replicasets, refusals]
    gets: [replicasets.apps]
    writes:
      pods: [create, patch, delete]
      replicasets/status.apps: [patch]
      replicasets/finalizers.apps: [update]
  deployment:
    watches: [deployments, quotas]
    gets: [deployments.apps]
    writes:
      replicasets.apps: [create, patch, delete]
      deployments/status.apps: [patch]
      deployments/finalizers.apps: [update]
  scheduler:
    watches: [room, filters, budgets, claims]
    writes:
      pods: [delete]
      pods/binding: [create]
      pods/status: [patch]
      persistentvolumeclaims: [patch]
      persistentvolumes: [patch]
  provisioner:
    watches: [room, filters, budgets, claims, replicasets, quotas]
    writes:
      nodes: [patch, delete]
      pods: [delete]
      pods/eviction: [create]
      nodeclaims.karpenter.sh: [create, patch, delete]
      nodeclaims/status.karpenter.sh: [patch]
      nodepools.karpenter.sh: [patch]
      nodepools/status.karpenter.sh: [patch]
  provisioner:nodeclasses:
    watches: [nodeclasses]
    writes:
      ec2nodeclasses/status.karpenter.k8s.aws: [patch]
  provisioner:simulated:
    writes:
      nodes: [create]
