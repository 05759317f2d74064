/* Preloaded into the processes under test: counts their durable steps and strikes one, steps their wall clock, and
 * keeps file events from them. It stands between Python or SQLite and libc, so it knows nothing of Spooler's code.
 * Its orders are on a board, a file that all those processes map; interposer.py is the other end. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

enum role { BYSTANDER, CLIENT, DAEMON, LAUNCHER, JOB };
enum events { DELIVERED, SILENT, REFUSED };
/* A full disk refuses the first kind, a broken one the first two. A crash can come before any. */
enum kind { TAKES_ROOM, FREES_ROOM, OFF_DISK };

static struct {
    int64_t victim, countdown, error, lasts, struck, is_failing, commits, clock_step, stepped_at, events;
    char step[PATH_MAX], root[PATH_MAX], job[PATH_MAX];
} *board;

static enum role role;
static pid_t loaded_in;
static char preload[PATH_MAX], board_variable[PATH_MAX];
static __thread int last_paged = -1;

#define REAL(name) ({ static void *found; (__typeof__(&name))(found ?: (found = dlsym(RTLD_NEXT, #name))); })

static int ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

/* A job's own programs are left alone: what they make of a bad disk is their affair. */
static enum role role_of(char *const argv[]) {
    if (!argv[0] || !strstr(argv[0], "python")) return BYSTANDER;
    for (; *argv; argv++) {
        if (ends_with(*argv, "/boot.py")) return LAUNCHER;
        if (!strcmp(*argv, "spooler.daemon") || ends_with(*argv, "/nursery.py")) return DAEMON;
    }
    return CLIENT;
}

__attribute__((constructor)) static void load(int argc, char **argv) {
    const char *path = getenv("FAULTS_BOARD");
    int file = path && role_of(argv) ? REAL(open)(path, O_RDWR) : -1;
    if (file < 0) return;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    role = role_of(argv), loaded_in = getpid();
    snprintf(preload, sizeof preload, "LD_PRELOAD=%s", getenv("LD_PRELOAD"));
    snprintf(board_variable, sizeof board_variable, "FAULTS_BOARD=%s", path);
    REAL(execve); /* looked up now, since a child of vfork must not */
}

/* Durable steps */

enum outcome { PASSES, FAILS, IS_STRUCK };

static enum outcome step(const char *call, const char *path, enum kind kind, int counts) {
    enum role own = role == LAUNCHER && getpid() != loaded_in ? JOB : role;
    if (board->error && (kind == OFF_DISK || (kind == FREES_ROOM && board->error == ENOSPC))) return PASSES;
    errno = board->error;
    if (board->is_failing) return FAILS;
    if (!counts || own != board->victim || __atomic_sub_fetch(&board->countdown, 1, __ATOMIC_SEQ_CST)) return PASSES;
    snprintf(board->step, sizeof board->step, "%s %s", call, path);
    board->is_failing = board->lasts;
    board->struck = 1;
    if (!board->error) kill(getpid(), SIGKILL);
    return IS_STRUCK;
}

static int is_armed(void) { return board && board->victim; }

static void locate(int folder, const char *name, char *path) {
    char link[32];
    ssize_t length = 0;
    if (name[0] != '/') {
        snprintf(link, sizeof link, folder == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", folder);
        length = readlink(link, path, PATH_MAX / 2);
        length = length < 0 ? 0 : length;
    }
    snprintf(path + length, PATH_MAX - length, "%s%s", length && name[0] ? "/" : "", name);
}

/* The daemon comes back to the status files of earlier jobs, which are no steps of this one. */
static int is_anothers(const char *path) {
    size_t length = strlen(board->job);
    if (!strncmp(path, "/users/dave/", 12)) return 1; /* the full user, whose status files are tried again and again */
    if (!strncmp(path, "/users/", 7)) path = strchrnul(path + 7, '/');
    if (strncmp(path, "/outbox/", 8) || path[8] == '.') return 0;
    return strncmp(path + 8, board->job, length) || (path[8 + length] && path[8 + length] != '@');
}

static enum outcome step_at(const char *call, int folder, const char *name, enum kind kind, int counts) {
    if (!is_armed()) return PASSES;
    char path[PATH_MAX];
    int before = errno;
    size_t root = strlen(board->root);
    enum outcome outcome = PASSES;
    locate(folder, name, path);
    if (!strncmp(path, board->root, root) && path[root] == '/') {
        counts = counts && strncmp(path + root, "/logs/", 6) && !is_anothers(path + root);
        if (counts) last_paged = -1;
        outcome = step(call, path + root + 1, kind, counts);
    } else if (!strncmp(path, "/sys/fs/cgroup/", 15) && name[0]) {
        /* Under v1, two hierarchies are enough to leave a group half made. */
        outcome = step(call, path, OFF_DISK, counts && strncmp(path + 15, "cpu", 3));
    }
    if (outcome == PASSES) errno = before;
    return outcome;
}

static int exists(int folder, const char *name) {
    int before = errno, found = !faccessat(folder, name, F_OK, AT_SYMLINK_NOFOLLOW);
    errno = before;
    return found;
}

/* A call that would change nothing is no step. */
#define MAKES(call, folder, name) (is_armed() && !exists(folder, name) && step_at(call, folder, name, TAKES_ROOM, 1))
#define REMOVES(call, folder, name) (is_armed() && exists(folder, name) && step_at(call, folder, name, FREES_ROOM, 1))
#define CHANGES(call, folder, name) step_at(call, folder, name, TAKES_ROOM, 1)
#define WRAP(name, parameters, arguments, fails) int name parameters { return (fails) ? -1 : REAL(name) arguments; }

WRAP(mkdir, (const char *p, mode_t m), (p, m), MAKES("mkdir", AT_FDCWD, p))
WRAP(mkdirat, (int d, const char *p, mode_t m), (d, p, m), MAKES("mkdir", d, p))
WRAP(symlink, (const char *t, const char *p), (t, p), MAKES("symlink", AT_FDCWD, p))
WRAP(symlinkat, (const char *t, int d, const char *p), (t, d, p), MAKES("symlink", d, p))
WRAP(link, (const char *t, const char *p), (t, p), MAKES("link", AT_FDCWD, p))
WRAP(linkat, (int s, const char *t, int d, const char *p, int f), (s, t, d, p, f), MAKES("link", d, p))
WRAP(rename, (const char *t, const char *p), (t, p), CHANGES("rename to", AT_FDCWD, p))
WRAP(renameat, (int s, const char *t, int d, const char *p), (s, t, d, p), CHANGES("rename to", d, p))
WRAP(unlink, (const char *p), (p), REMOVES("unlink", AT_FDCWD, p))
WRAP(unlinkat, (int d, const char *p, int f), (d, p, f), REMOVES("unlink", d, p))
WRAP(rmdir, (const char *p), (p), REMOVES("rmdir", AT_FDCWD, p))
WRAP(ftruncate64, (int d, off64_t n), (d, n), step_at("truncate", d, "", FREES_ROOM, 1))
WRAP(syncfs, (int d), (d), CHANGES("sync", d, ""))

static int synced(int file, int (*sync)(int)) {
    char path[PATH_MAX];
    if (CHANGES("sync", file, "") || sync(file)) return -1;
    if (board && (locate(file, "", path), ends_with(path, "-wal"))) board->commits++;
    return 0;
}

int fsync(int file) { return synced(file, REAL(fsync)); }
int fdatasync(int file) { return synced(file, REAL(fdatasync)); }

int openat64(int folder, const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return flags & O_CREAT && MAKES("create", folder, name) ? -1 : REAL(openat64)(folder, name, flags, mode);
}

int open64(const char *name, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    return openat64(AT_FDCWD, name, flags, mode);
}

/* The write that fills a disk is cut short, and only the next one fails. One word, such as a claim on a call, lies
 * within a block, and so is written whole or not at all. */
ssize_t write(int file, const void *data, size_t size) {
    enum outcome outcome = size ? CHANGES("write", file, "") : PASSES;
    if (outcome == IS_STRUCK && board->error == ENOSPC && size > 4) return REAL(write)(file, data, size / 2);
    return outcome ? -1 : REAL(write)(file, data, size);
}

/* The pages of one commit are one step. That SQLite survives a crash among them is for its own tests to show. */
ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
    if (step_at("write", file, "", TAKES_ROOM, file != last_paged)) return -1;
    last_paged = is_armed() ? file : -1;
    return REAL(pwrite64)(file, data, size, at);
}

int statvfs64(const char *path, struct statvfs64 *found) {
    int result = REAL(statvfs64)(path, found);
    if (board && board->is_failing && board->error == ENOSPC) found->f_bavail = found->f_bfree = 0;
    return result;
}

/* Handing a job on changes no file, but must happen once. */

ssize_t sendmsg(int channel, const struct msghdr *message, int flags) {
    if (is_armed() && message->msg_controllen) step("send", "a descriptor", OFF_DISK, 1);
    return REAL(sendmsg)(channel, message, flags);
}

#define SPAWN(name)                                                                                              \
    int name(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions, const posix_spawnattr_t *how, \
             char *const argv[], char *const env[]) {                                                            \
        if (is_armed() && role == LAUNCHER) step("spawn", path, OFF_DISK, 1);                                    \
        return REAL(name)(pid, path, actions, how, argv, env);                                                   \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* On a shared spool a launcher begins as "python -I -S -c", which waits to be put in its cgroups. */
static int is_wrapper(char *const argv[]) {
    return role == DAEMON && role_of(argv) == CLIENT && argv[1] && argv[2] && argv[3] && !strcmp(argv[3], "-c");
}

/* The daemon gives a launcher none of its own environment, so we put ourselves back in. */
int execve(const char *path, char *const argv[], char *const env[]) {
    size_t count = 0;
    if (!board || (role_of(argv) != LAUNCHER && !is_wrapper(argv))) return REAL(execve)(path, argv, env);
    while (env[count]) count++;
    char *with_us[count + 3];
    memcpy(with_us, env, count * sizeof *env);
    with_us[count] = preload, with_us[count + 1] = board_variable, with_us[count + 2] = NULL;
    return REAL(execve)(path, argv, with_us);
}

/* The wall clock, and with it the stamps of the files that change after its step */

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = REAL(clock_gettime)(clock, now);
    if (board && clock == CLOCK_REALTIME) now->tv_sec += board->clock_step;
    return result;
}

static int restamped(int result, struct stat64 *found) {
    struct timespec *stamps[] = {&found->st_ctim, &found->st_mtim};
    for (int i = 0; i < 2 && !result && board; i++)
        if (stamps[i]->tv_sec * 1000000000LL + stamps[i]->tv_nsec > board->stepped_at)
            stamps[i]->tv_sec += board->clock_step;
    return result;
}

int stat64(const char *p, struct stat64 *s) { return restamped(REAL(stat64)(p, s), s); }
int lstat64(const char *p, struct stat64 *s) { return restamped(REAL(lstat64)(p, s), s); }
int fstat64(int d, struct stat64 *s) { return restamped(REAL(fstat64)(d, s), s); }
int fstatat64(int d, const char *p, struct stat64 *s, int f) { return restamped(REAL(fstatat64)(d, p, s, f), s); }

/* File events. On NFS a watch is granted and hears nothing of other machines, and there are no leases. */

int inotify_add_watch(int instance, const char *path, uint32_t mask) {
    if (board && board->events == REFUSED) return errno = ENOSPC, -1;
    return REAL(inotify_add_watch)(instance, board && board->events == SILENT ? "/proc/sys" : path, mask);
}

int fcntl64(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (board && board->events == SILENT && command == F_SETLEASE) return errno = EINVAL, -1;
    return REAL(fcntl64)(file, command, argument);
}
