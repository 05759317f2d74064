"""The machine: its accounts, processes and files, as the kernel shows them."""
