"""The rightsize component, which replaces NodeClaims that Karpenter made too small for their daemons."""
