"""What the machine has to give out, and the cgroups that hold each job to its part."""
