"""The built-in experiments, the report and the command line. Users' scripts need only `interp`."""

import pkgutil

# A user's folder of this name with no __init__.py would lose to ours, so its modules join ours.
__path__ = pkgutil.extend_path(__path__, __name__)
