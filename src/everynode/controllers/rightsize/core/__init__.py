"""Decides which NodeClaims rightsize creates, marks and deletes.

`swaps.py` checks each new claim of Karpenter's, and "swaps" one that is too small for a larger one.
`capacity.py` answers repair's requests for more nodes. Both create claims through `launches.py`.

A "mark" is rightsize's annotation on a claim or node, together with `karpenter.sh/do-not-disrupt`. It keeps
Karpenter from consolidating the node back to the wrong size. `marked_claims.py` removes the mark once it is
no longer needed.
"""
