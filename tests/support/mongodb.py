"""A real MongoDB server for tests."""

import pymongo

from pumphouse_ops.local.servers import Server
from tests.support.rig import eventually


class MongoDb(Server):
    """A replica set with one member, since change streams need a replica set."""

    def __init__(self, program):
        super().__init__()
        self.program = program

    def url(self, database):
        return f"mongodb://127.0.0.1:{self.port}/{database}?directConnection=true"

    def client(self, **options):
        return pymongo.MongoClient(self.url(""), **options)

    def start(self):
        super().start()
        with self.client() as client:
            if "setName" not in client.admin.command("hello"):
                members = [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]
                client.admin.command("replSetInitiate", {"_id": "test", "members": members})
            eventually(lambda: client.admin.command("hello")["isWritablePrimary"])

    def _create(self):
        (self.folder / "data").mkdir()

    def _command(self):
        listen = ["--bind_ip=127.0.0.1", f"--port={self.port}", "--nounixsocket"]
        sizes = [
            # Only a cap. A transaction and its oplog entries must fit in a tenth of it.
            "--wiredTigerCacheSizeGB=16",
            "--oplogSize=40",
            "--setParameter=diagnosticDataCollectionEnabled=false",
        ]
        return [self.program, "--dbpath=data", "--replSet=test", *listen, *sizes]

    def _answers(self):
        with self.client(serverSelectionTimeoutMS=500) as client:
            try:
                return client.admin.command("ping")
            except pymongo.errors.PyMongoError:
                return False
