"""Key-value buckets (NATS ADR-8).

An object store keeps its index as a bucket keeps its keys, so `buckets`, `cursor` and `watcher`
serve it too.
"""
