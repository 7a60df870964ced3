from kvrelay.settings import RouterSettings, handed_over
from kvrelay_router.siblings import Siblings

settings, siblings = handed_over(RouterSettings), Siblings.from_environment()
# Imported here, so that a supervisor does without the fronts and their memory.
if settings.router_processes > 1 and siblings.place is None:
    from kvrelay_router.supervisor import run_supervisor

    run_supervisor(settings)
else:
    from kvrelay_router.program import run_router

    run_router(settings, siblings)
