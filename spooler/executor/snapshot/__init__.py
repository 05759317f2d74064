"""Runs a job in a copy of its project, for the ``snapshot`` option. All of it has the rights of the job's owner.

The **snapshot** is the project as the client saved it in the job's folder, and never changes. Each attempt unpacks a
**copy** of its own, and when it has ended its new files are **delivered** to the project.
"""
