#include "base/jobs.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/cgroup.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/size.h"

struct job {
    STAILQ_ENTRY(job) link;
    void (*run)(void *context);
    void *context;
};

struct jobs {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, job) queue;
    bool stopping;
    unsigned thread_count;
    pthread_t threads[];
};

static void *serve(void *context)
{
    struct jobs *jobs = context;
    for (;;) {
        pthread_mutex_lock(&jobs->lock);
        while (STAILQ_EMPTY(&jobs->queue) && !jobs->stopping)
            pthread_cond_wait(&jobs->changed, &jobs->lock);
        struct job *job = STAILQ_FIRST(&jobs->queue);
        if (job)
            STAILQ_REMOVE_HEAD(&jobs->queue, link);
        pthread_mutex_unlock(&jobs->lock);
        if (!job)
            return NULL;
        job->run(job->context);
        free(job);
    }
}

struct jobs *jobs_start(const char *name, unsigned threads)
{
    struct jobs *jobs = xcalloc(1, sizeof *jobs + threads * sizeof(pthread_t));
    pthread_mutex_init(&jobs->lock, NULL);
    pthread_cond_init(&jobs->changed, NULL);
    STAILQ_INIT(&jobs->queue);
    jobs->thread_count = threads;

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (unsigned i = 0; i < threads; i++) {
        int status = pthread_create(&jobs->threads[i], NULL, serve, jobs);
        if (status != 0) {
            log_error("cannot start the %s threads: %s", name, strerror(status));
            abort();
        }
        pthread_setname_np(jobs->threads[i], name);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return jobs;
}

void jobs_add(struct jobs *jobs, void (*run)(void *context), void *context)
{
    struct job *job = xmalloc(sizeof *job);
    *job = (struct job){.run = run, .context = context};
    pthread_mutex_lock(&jobs->lock);
    STAILQ_INSERT_TAIL(&jobs->queue, job, link);
    pthread_cond_signal(&jobs->changed);
    pthread_mutex_unlock(&jobs->lock);
}

void jobs_stop(struct jobs *jobs)
{
    if (!jobs)
        return;
    pthread_mutex_lock(&jobs->lock);
    jobs->stopping = true;
    pthread_cond_broadcast(&jobs->changed);
    pthread_mutex_unlock(&jobs->lock);
    for (unsigned i = 0; i < jobs->thread_count; i++)
        pthread_join(jobs->threads[i], NULL);
    pthread_cond_destroy(&jobs->changed);
    pthread_mutex_destroy(&jobs->lock);
    free(jobs);
}

struct range {
    atomic_size_t next;
    size_t count;
    void (*run)(void *context, size_t index);
    void *context;
};

static void work_through(void *context)
{
    struct range *range = context;
    for (size_t i = range->next++; i < range->count; i = range->next++)
        range->run(range->context, i);
}

void jobs_for_each(unsigned threads, size_t count, void (*run)(void *context, size_t index),
                   void *context)
{
    struct range range = {0, count, run, context};
    unsigned others = (unsigned)MAX(MIN(threads, count), 1) - 1;
    struct jobs *jobs = jobs_start("for-each", others);
    for (unsigned i = 0; i < others; i++)
        jobs_add(jobs, work_through, &range);
    work_through(&range);
    jobs_stop(jobs);
}

unsigned jobs_core_count(void)
{
    cpu_set_t allowed;
    uint64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    uint64_t quota = cgroup_cores();
    return (unsigned)MIN(cores, quota);
}
