"""What rank 0's node says while the job runs."""

from launching import until
from made_up import MadeUp, at

from distlog.events import job
from distlog.node.live_console import LiveConsole
from distlog.recording.place import LAUNCHER, Place
from distlog.settings import Settings
from distlog.store.layout import Identity


def test_an_elastic_job_that_has_shrunk_misses_no_rank(capfd):
    made = MadeUp(4)
    identity = Identity(format=1, id=made.path.name, name="", created=0)
    about = {"folder": "", "launcher": "torchrun", "abilities": job.Abilities(), "role": LAUNCHER}
    console = LiveConsole(
        Place(settings=Settings(dir="."), identity=identity, world_size=4, **about), None
    )
    for rank in made.restart(2).ranks:
        state = at(3, waiting=True)
        made.by_launcher(job.Stall(rank=rank, idle_seconds=130, responsive=True, state=state))
    said = until(lambda: console.update() or capfd.readouterr().err)
    assert "all ranks wait in the same collective" in " ".join(said.replace("distlog:", "").split())
