"""The config type of a user's optax transformation, which is stored as a hash and never as code."""

from typing import Any, Self

from moe.config.code_identity import fingerprint_code
from moe.config.plugins import Plugin

STORED_PREFIX = "optax-"
_HASH_LENGTH = 16


def is_optax_transformation(value: object) -> bool:
    """Returns whether `value` has the methods of an `optax.GradientTransformation`. It does not import optax."""
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in ("init", "update"))


class OptaxOptimizer(Plugin):
    """A value of `TrainConfig.optimizer`. Instances with equal names are equal, and so share compiled programs.

    Attributes:
        name: `STORED_PREFIX` and a hash of the transformation, its hyperparameters and the user's code in it.
        transformation: The `optax.GradientTransformation`, or None in a config that was read from a checkpoint.
    """

    def __init__(self, name: str, transformation: Any = None) -> None:
        self.name = name
        self.transformation = transformation

    @classmethod
    def from_transformation(cls, transformation: Any) -> Self:
        """Returns an instance that wraps `transformation`, and is named after its hash."""
        fingerprint = fingerprint_code([transformation.init, transformation.update])
        return cls(STORED_PREFIX + fingerprint[:_HASH_LENGTH], transformation)

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OptaxOptimizer) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def _validate_fields(self) -> None:
        """Accepts any transformation, because only `name` is hashed and stored."""
