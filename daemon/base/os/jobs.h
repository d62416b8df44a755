/* jobs.h - threads that take jobs in the order given, for work that must not hold up a loop. */
#pragma once

#include <stddef.h>

struct jobs;

/* `name` labels the threads, in at most 15 bytes. They take no signals. */
struct jobs *jobs_start(const char *name, unsigned threads);

/* From any thread, a job included. The job runs with that thread's actor: see actor.h. */
void jobs_add(struct jobs *jobs, void (*run)(void *context), void *context);

/* The same, for an owner that shares the threads with others. A free thread goes to the owner with
 * the fewest jobs running, and an owner gets a second one only while half of them are idle. The
 * name is copied. With "" the job has no owner, and takes any thread. */
void jobs_add_for(struct jobs *jobs, const char *owner_name, void (*run)(void *context),
                  void *context);

/* Runs what is still queued, joins the threads and frees them. NULL is allowed. */
void jobs_stop(struct jobs *jobs);

/* Calls run(context, i) for each i below `count` on up to `threads` threads, this one included,
 * and returns when all are done. It starts threads, so it suits milliseconds of work or more. */
void jobs_for_each(unsigned threads, size_t count, void (*run)(void *context, size_t index),
                   void *context);

/* The cores this process may use, by its affinity and its cgroup's quota. */
unsigned jobs_core_count(void);
