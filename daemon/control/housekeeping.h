/* housekeeping.h - frees the disk of what is no longer needed, without a command. */
#pragma once

/* A job that runs until the daemon stops. It takes the struct control. */
void housekeeping_run(void *context);
