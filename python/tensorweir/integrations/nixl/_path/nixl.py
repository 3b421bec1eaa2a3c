"""With this folder on the path, `import nixl` finds this module, which has itself replaced."""

import sys

from tensorweir.integrations.nixl import install

del sys.modules[__name__]
install()
