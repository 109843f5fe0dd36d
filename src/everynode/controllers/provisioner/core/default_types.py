"""The instance types that the provisioner may launch if it is given no catalog.

With the whole built-in catalog, a pool without requirements could launch a t3a.nano, a family that its launch
template cannot boot, or a 32 TiB machine for a mistyped request. Do not add types: an upgrade must not change
what a pool launches. Do not remove any either: stored NodeClaims name them.
"""

from everynode.model.catalog import Catalog

_USUAL = ("large", "xlarge", "2xlarge", "4xlarge", "12xlarge")
_SIZES = {
    **dict.fromkeys(("c5", "c6a", "c6i", "c7g", "m5", "m6a", "m7g", "r5", "r6a", "r7g"), _USUAL),
    **dict.fromkeys(("m6i", "r6i"), (*_USUAL, "24xlarge")),
    "g4dn": ("xlarge", "2xlarge", "12xlarge"),
    "g5": ("xlarge", "12xlarge"),
    "t3": ("medium", "large"),
}


def default_types(built_in: Catalog) -> Catalog:
    """Return the part of the built-in catalog that the provisioner launches from by default."""
    names = {f"{family}.{size}" for family, sizes in _SIZES.items() for size in sizes}
    return Catalog((each for each in built_in.types if each.name in names), built_in.source)
