"""The Flower ServerApp, for Flower's own runtime."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedshift.report import console
from fedshift.runs.folder import RunFolder, fresh_path
from fedshift.settings import Settings, read_settings, validated
from fedshift_server.coordinator import Coordinator

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """The run config holds settings, `config` and `out`; an empty string leaves one unset."""
    values = {key: value for key, value in context.run_config.items() if value != ""}
    out, config = (str(values.pop(key, "")) for key in ("out", "config"))
    settings = validated(Settings, read_settings(Path(config)) if config else {}, values)
    folder = RunFolder(Path(out or fresh_path(settings.method)).resolve())
    folder.create(settings)
    with folder.locked(), console.watch() as listener:
        Coordinator(grid, folder, listener).run()
    console.show_result(folder)
