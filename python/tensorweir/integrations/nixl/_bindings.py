"""What programs import from `nixl._bindings`."""

from ._errors import *  # noqa: F403
from ._lists import *  # noqa: F403
from ._low_level import *  # noqa: F403
from ._values import *  # noqa: F403
