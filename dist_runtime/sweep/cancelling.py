"""`dist-sweep cancel`: for good, also for a run that is between two jobs or shares its job with others."""

from collections.abc import Collection

from dist_runtime.errors import Refusal
from dist_runtime.scheduler.interface import Unreachable
from dist_runtime.sweep.survey import Survey


def cancel(survey: Survey, indices: Collection[int]) -> list[int]:
    """Returns those of the runs that were live."""
    chosen = {view.index: view for view in survey.look() if view.index in indices and view.is_live}
    # Marked first. A job that we have not heard of, such as a successor, then ends by itself.
    for view in chosen.values():
        survey.record.run(view.index).cancel(view.plan)
    views = survey.look(asking=False)
    shared = {view.job_id for view in views if view.is_live and view.index not in chosen}
    jobs = {
        view.job_id: view.submission
        for view in views
        if view.index in chosen and view.job_id and view.submission and view.job_id not in shared
    }
    try:
        survey.scheduler.cancel(jobs)
    except Unreachable as error:
        raise Refusal(
            f"The runs are cancelled and their jobs will end themselves, but scancel failed: {error}"
        ) from None
    return list(chosen)
