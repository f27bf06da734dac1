"""What `hvd-compress run` does inside the processes that its command starts."""

#: The compressor's config, as JSON.
CONFIG_VARIABLE = "HVD_COMPRESS_RUN"
#: The file that a process deletes when it trains, so that `witness` stays silent.
WITNESS_VARIABLE = "HVD_COMPRESS_RUN_FILE"
