"""The limit: bytes prepared beforehand, and no client at all."""

from contextlib import closing

from ..raw import RawNats, pub_frame


class Contestant:
    def run(self, scenario, job, meter):
        scenario(job, meter)

    def publish_many(self, job, meter):
        batch = pub_frame(job.subject_names[0], job.body) * job.batch
        with closing(RawNats(job)) as raw, meter:
            for _ in range(job.count // job.batch):
                raw.sock.sendall(batch)
            raw.flush()
