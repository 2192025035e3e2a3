"""The loggers that the library shares with the command-line interface."""

import logging

# The ancestor of every module's logger. Progress bars are shown while it is enabled for INFO.
package_logger = logging.getLogger("neurosvm")

# Text that is the result of a command, such as a job script. The command prints it verbatim on standard output.
output_logger = logging.getLogger("neurosvm.stdout")
