"""The stores that are built on JetStream.

An object store keeps its index as a bucket keeps its keys, so `buckets`, `cursor` and `watcher`
serve both.
"""
