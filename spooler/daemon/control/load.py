"""Adds up what the running jobs have booked, for the machine and for each user."""

from spooler.daemon.context import Context
from spooler.daemon.running.dispatcher import Dispatcher
from spooler.daemon.scheduling.scheduler import why_unavailable
from spooler.model import api


def of_machine(context: Context, dispatcher: Dispatcher) -> api.MachineLoad:
    capacity = context.resources.capacity()
    running = [attempt.status for attempt in dispatcher.attempts.values()]
    cards = [
        api.CardLoad(
            index=card.index,
            name=card.name,
            mem=card.mem,
            used=card.used,
            busy=card.busy,
            jobs=[str(job.key) for job in running if card.index in job.allocation.gpus],
            note=why_unavailable(card),
        )
        for card in capacity.cards
    ]
    return api.MachineLoad(
        cpus=(sum(job.booking.cpus for job in running), capacity.cpus),
        mem=(sum(job.booking.mem or 0 for job in running), capacity.mem),
        cards=cards,
    )


def of_users(context: Context, dispatcher: Dispatcher) -> list[api.UserLoad]:
    dispatcher.charge()
    use, waiting, rows = dispatcher.shares.use, context.store.waiting, []
    running = [attempt.status for attempt in dispatcher.attempts.values()]
    for name in sorted({*use, *(job.user for job in running), *+waiting}):
        jobs = [job for job in running if job.user == name]
        rows.append(
            api.UserLoad(
                user=name,
                running=len(jobs),
                waiting=waiting[name],
                cpus=sum(job.booking.cpus for job in jobs),
                mem=sum(job.booking.mem or 0 for job in jobs),
                gpus=len({card for job in jobs for card in job.allocation.gpus}),
                use=use.get(name, 0.0),
                weight=context.resources.settings.limits_of(name).weight,
            )
        )
    return rows
