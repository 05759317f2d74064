#!/bin/sh
#SPOOL --cpus 1
echo "Hello from job $SPOOL_JOB_ID."
