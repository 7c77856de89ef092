"""The built-in experiments, the report and the command line. Users' scripts need only `interp`."""
