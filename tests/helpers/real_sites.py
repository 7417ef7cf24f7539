"""A deployment in one process: the real ClientApp on each site's own files and folder."""

from flwr.app import Context, RecordDict

from fedshift.deployment import signing
from fedshift.runs.folder import RunFolder
from fedshift.runs.store import FolderStore
from fedshift_client.app import app
from fedshift_server.cli import _fresh
from fedshift_server.coordinator import Coordinator
from fedshift_server.roster import Enrolled
from fedshift_sim.grid import InProcessPool, PoolGrid


class Sites(PoolGrid):
    """The subfolders of `data`. `before(name, message)` runs ahead of each message."""

    def __init__(self, data, root, before=lambda name, message: None, **config):
        names = sorted(path.name for path in data.iterdir())
        super().__init__(InProcessPool(), names, FolderStore(root))
        self.data, self.root, self.before, self.away = data, root, before, set()
        self.config, self.replies = config, []

    def folder(self, name):
        return self.root / f"fedshift-{name}"

    def key(self, name):
        if not (path := self.folder(name) / ".work" / "key").exists():
            path.write_text(signing.private_text(signing.new_key()))
        return path.read_text()

    def get_node_ids(self):
        return [node_id for node_id, name in self.names.items() if name not in self.away]

    def _deliver(self, messages):
        for message in messages:
            name = self.names[node_id := message.metadata.dst_node_id]
            self.before(name, message)
            (self.folder(name) / ".work").mkdir(parents=True, exist_ok=True)
            places = {"data": str(self.data / name), "folder": str(self.folder(name))}
            config = {"name": name, "device": "cpu", "key": self.key(name), **places, **self.config}
            self.replies.append(app(message, Context(1, node_id, config, RecordDict(), {})))
            yield self.replies[-1]

    def train(self, out="first", listener=None, **settings):
        """As `fedshift server run`, which resumes if `out` has begun."""
        folder = RunFolder(self.root / out)
        if not folder.started:
            folder.create(_fresh({"report": False} | settings))
        Coordinator(self, folder, listener, roster=Enrolled(lambda: self.names)).run()
        return folder
