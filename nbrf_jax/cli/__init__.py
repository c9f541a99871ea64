"""The command line: one module per command, with `add_arguments(parser)` and `run(**options)`.

Every command module is imported to build the parser, so it imports third-party libraries, directly
or indirectly, only inside its functions. `--help` then works with the standard library alone, and
`runtime.configure_process` can set environment variables before JAX reads them.
"""
