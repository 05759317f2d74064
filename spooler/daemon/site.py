"""The parts that all stages of a running daemon share."""

from dataclasses import dataclass

from spooler.daemon.books import Books
from spooler.daemon.confinement import Confinement
from spooler.daemon.resources import Resources
from spooler.daemon.users import Users
from spooler.model.layout import Layout


@dataclass(frozen=True)
class Site:
    layout: Layout
    books: Books
    users: Users
    resources: Resources
    confinement: Confinement
