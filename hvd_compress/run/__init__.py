"""What `hvd-compress run` does inside the processes that its command starts."""

#: The compressor's config, as JSON.
CONFIG_VARIABLE = "HVD_COMPRESS_RUN"
#: The id of the command's own process, and the file in which that learns that another has trained.
LAUNCHER_VARIABLE, WITNESS_VARIABLE = "HVD_COMPRESS_RUN_PID", "HVD_COMPRESS_RUN_FILE"
