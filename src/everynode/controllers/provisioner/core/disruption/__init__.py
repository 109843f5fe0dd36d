"""The disruption queue, through which the provisioner removes or replaces a working node for any reason.

As in Karpenter, a "command" is one decision to remove some nodes and launch their replacements, if any.

1. `candidates.py` finds the nodes that have a reason to go.
2. `selection.py` simulates their removal within the pools' budgets, and proposes a command.
3. `commands.py` stores the command on the NodeClaims, and launches its replacements.
4. `progress.py` taints the nodes, waits for the replacements, and checks the command again. It then deletes
   the claims, which starts the drain, or it cancels the command.
5. `cool_down.py` marks the nodes that received the pods, so that consolidation leaves them alone for a while.

`queue.py` runs these steps as one pass, and remembers what is not stored in the cluster.
"""
