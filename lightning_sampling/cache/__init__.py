"""Keep the results of costly work on disk: entries, their keys, sharded jobs and stored rows."""
