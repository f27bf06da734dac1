"""What `hvd-compress run` does inside the processes that its command starts."""

#: The compressor's config, as JSON.
CONFIG_VARIABLE = "HVD_COMPRESS_RUN"
