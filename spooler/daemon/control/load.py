"""Adds up what the running jobs have booked, for the machine and for each user."""

from spooler.daemon.context import Context
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.scheduling.bookings import why_unavailable
from spooler.model import api


def of_machine(context: Context, dispatcher: Dispatcher, caller: str) -> api.MachineLoad:
    capacity, blocker = context.resources.capacity(), dispatcher.blocker()
    limits = context.resources.settings.limits_of(caller)
    running = {key: attempt.running for key, attempt in dispatcher.attempts.items()}
    cards = [
        api.CardLoad(
            index=card.index,
            name=card.name,
            mem=card.mem,
            used=card.used,
            busy=card.busy,
            jobs=[str(key) for key, job in running.items() if card.index in job.allocation.gpus],
            note=why_unavailable(card),
        )
        for card in capacity.cards
    ]
    return api.MachineLoad(
        cpus=(sum(job.request.cpus for job in running.values()), capacity.cpus),
        mem=(sum(job.request.mem or 0 for job in running.values()), capacity.mem),
        cards=cards,
        notifications=context.store.ledger.count_notifications(),
        blocker=blocker and blocker.reason,
        default_time=limits.default_time,
        max_time=limits.max_time,
        default_mem=limits.mem_for(capacity.mem),
        cpus_cap=limits.cpus,
        mem_cap=limits.mem,
        gpus_cap=limits.gpus,
    )


def of_users(context: Context, dispatcher: Dispatcher) -> list[api.UserLoad]:
    dispatcher.charge()
    use, waiting, rows = dispatcher.shares.use, context.store.waiting, []
    running = [attempt.running for attempt in dispatcher.attempts.values()]
    for name in sorted({*use, *(job.user for job in running), *+waiting}):
        jobs = [job for job in running if job.user == name]
        rows.append(
            api.UserLoad(
                user=name,
                running=len(jobs),
                waiting=waiting[name],
                cpus=sum(job.request.cpus for job in jobs),
                mem=sum(job.request.mem or 0 for job in jobs),
                gpus=len({card for job in jobs for card in job.allocation.gpus}),
                use=use.get(name, 0.0),
                weight=context.resources.settings.limits_of(name).weight,
            )
        )
    return rows
