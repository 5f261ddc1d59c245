/* The table of settings, and how their text is gathered from its sources. Parsing, `weft info`
 * and docs/settings.md all come from the table. No message quotes text that could be a secret. */
#include "base/settings.h"

#include <ctype.h>
#include <ini.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/setting_value.h"
#include "base/text_file.h"

#define PREFIX "WEFT_"
#define FILE_MAX (16 * MIB)

enum { PREFIX_LENGTH = sizeof PREFIX - 1, NAME_ROOM = 48, STRAYS_MAX = 16 };

/* Filled from the table of transports. The last four words are "self", an end, "all" and an end. */
static struct word transports[TRANSPORT_BITS + 4];
static char all_transports[TEXT_ROOM], encrypting_transports[TEXT_ROOM];
static uint64_t encrypting_bits;

static void list_transports(void) {
    struct transport_names names = transport_table_names();
    uint64_t all = 0;
    for (size_t i = 0; i < names.count; i++) {
        struct word word = {names.words[i].name, names.words[i].bit};
        transports[i] = word;
        all |= word.value;
        text_append(all_transports, "%s%s", i ? "," : "", word.name);
        if (word.value & names.encrypting)
            text_append(encrypting_transports, "%s%s", *encrypting_transports ? " and " : "",
                        word.name);
    }
    transports[names.count] = (struct word){"self", 0};
    transports[names.count + 2] = (struct word){"all", all};
    encrypting_bits = names.encrypting;
}

// clang-format off
static const struct word levels[] = {
    {"off", LOG_OFF}, {"warn", LOG_WARN}, {"info", LOG_INFO}, {"debug", LOG_DEBUG}, {0},
    {"warning", LOG_WARN}, {0}};
static const struct word switches[] = {
    {"on", 1}, {"off", 0}, {0},
    {"yes", 1}, {"no", 0}, {"true", 1}, {"false", 0}, {"1", 1}, {"0", 0}, {"y", 1}, {"n", 0}, {0}};
static const struct word encryptions[] = {
    {"auto", ENCRYPT_AUTO}, {"on", ENCRYPT_ON}, {"off", ENCRYPT_OFF}, {0},
    {"yes", ENCRYPT_ON}, {"true", ENCRYPT_ON}, {"1", ENCRYPT_ON}, {"y", ENCRYPT_ON},
    {"no", ENCRYPT_OFF}, {"false", ENCRYPT_OFF}, {"0", ENCRYPT_OFF}, {"n", ENCRYPT_OFF}, {0}};
static const struct word copies[] = {
    {"auto", SHM_COPY_AUTO}, {"direct", SHM_COPY_DIRECT}, {"pipeline", SHM_COPY_PIPELINE}, {0},
    {0}};
static const struct word uses[] = {
    {"auto", ZERO_COPY_AUTO}, {"on", ZERO_COPY_ON}, {"off", ZERO_COPY_OFF}, {0}, {0}};
static const struct word times[] = {
    {"ns", 1}, {"us", MICROSECOND}, {"ms", MILLISECOND}, {"s", SECOND}, {"min", 60 * SECOND},
    {"h", 3600 * SECOND}, {0},
    {"", SECOND}, {"sec", SECOND}, {"m", 60 * SECOND}, {0}};

#define FIELD(member) offsetof(struct settings, member)

static const struct setting table[] = {
    {"WEFT_TRANSPORTS", SET, FIELD(transports), all_transports,
     "The paths that data may take; self is always on", transports, 0},
    {"WEFT_INTERFACES", STRING, FIELD(interfaces), NULL,
     "The network interfaces to advertise, best first: names or patterns with commas", NULL, 0},
    {"WEFT_VERBS_DEVICES", STRING, FIELD(verbs_devices), NULL,
     "The RDMA devices to use, best first: names such as mlx5_0 or mlx5_0:1, or patterns", NULL, 0},
    {"WEFT_VERBS_GID", CODE, FIELD(verbs_gid), NULL,
     "The index of the RDMA port's address, if not the best", NULL, UINT8_MAX},
    {"WEFT_VERBS_PKEY", CODE, FIELD(verbs_pkey), NULL,
     "The InfiniBand partition's key, if not the port's first", NULL, UINT16_MAX},
    {"WEFT_VERBS_SL", CODE, FIELD(verbs_level), "0",
     "The service level of RDMA connections", NULL, 15},
    {"WEFT_VERBS_TRAFFIC_CLASS", CODE, FIELD(verbs_class), "0",
     "The traffic class of RDMA connections, which on RoCE holds the DSCP", NULL, UINT8_MAX},
    {"WEFT_FABRIC_PROVIDER", STRING, FIELD(fabric_provider), NULL,
     "The libfabric provider of the fabric transport, if not the first that suits", NULL, 0},
    {"WEFT_ZERO_COPY", CHOICE, FIELD(zero_copy), "auto",
     "Whether NICs move data in place; auto means on verbs, and not on libfabric",
     uses, 0},
    {"WEFT_PORT", PORTS, FIELD(port), NULL,
     "Where each context listens, if not on any free port", NULL, 0},
    {"WEFT_ADVERTISE", STRING, FIELD(advertise), NULL,
     "The host or host:port to put in addresses, behind a firewall or NAT", NULL, 0},
    {"WEFT_KEY", SECRET, FIELD(key), NULL,
     "The job's key, in place of the user's key file", NULL, 16},
    {"WEFT_ENCRYPT", CHOICE, FIELD(encryption), "auto",
     "Which TCP data is encrypted; auto means that of listeners with the key. Peers must agree about on", encryptions, 0},
    {"WEFT_LOG", CHOICE, FIELD(log), "warn",
     "What is written to standard error", levels, 0},
    {"WEFT_TRACE", STRING, FIELD(trace), NULL,
     "A file that gets every rank's operations, for Perfetto", NULL, 0},
    {"WEFT_WARN_AFTER", TIME, FIELD(warn_ns), "1min",
     "How long a wait may get nowhere before one warning says why; 0 for never", times, 0},
    {"WEFT_ASYNC_PROGRESS", SWITCH, FIELD(async_progress), "off",
     "Whether a thread moves each worker's data while the program computes", switches, 0},
    {"WEFT_CMA", SWITCH, FIELD(cma), "on",
     "Whether local peers may copy straight from and to this process's memory", switches, 0},
    {"WEFT_SHM_COPY", CHOICE, FIELD(shm_copy), "auto",
     "How large messages are copied between local peers; auto measures both ways", copies, 0},
    {"WEFT_BUDGET", SIZE, FIELD(budget), "64M",
     "The memory for unmatched messages, after which senders wait; if set, it never grows", size_units, MIB},
    {"WEFT_KEEPALIVE", TIME, FIELD(keepalive_ns), "30s",
     "How long a remote host may be silent before its peers count as lost", times, SECOND},
    {"WEFT_CONNECT_TIMEOUT", TIME, FIELD(connect_ns), "30s",
     "How long making a connection may take", times, MILLISECOND},
    {"WEFT_LINGER", TIME, FIELD(linger_ns), "10s",
     "How long closing waits for a keyless peer to take completed sends; if set, for any peer", times, 0},
    {"WEFT_JOIN_TIMEOUT", TIME, FIELD(join_ns), "2min",
     "How long joining a job waits for the other ranks", times, MILLISECOND},
    {"WEFT_RANK", NUMBER, FIELD(rank), NULL,
     "This process's rank, when joining by WEFT_MEET", NULL, 0},
    {"WEFT_SIZE", NUMBER, FIELD(size), NULL,
     "The number of ranks, when joining by WEFT_MEET", NULL, 1},
    {"WEFT_MEET", STRING, FIELD(meet), NULL,
     "Where rank 0 listens for the others: host:port or [IPv6]:port", NULL, 0},
    {"WEFT_RESTARTS", NUMBER, FIELD(restarts), NULL,
     "How often this rank has been restarted; if set, joining outlasts the loss of other ranks", NULL, 0},
    {"WEFT_TUNING", STRING, FIELD(tuning), NULL,
     "A file that overrides the choice of algorithms for collectives", NULL, 0},
    {"WEFT_MPI_COLLECTIVES", CHOICE, FIELD(mpi_collectives), "auto",
     "Whether Weft takes an MPI's collectives; on vouches that all ranks have it. Not from a file",
     uses, 0},
    {"WEFT_NCCL", SWITCH, FIELD(nccl), "off",
     "Whether NCCL runs the collectives on device memory that it has", switches, 0},
    {"WEFT_CONFIG", STRING, FIELD(config), NULL,
     "An ini file of settings", NULL, 0},
};
// clang-format on

enum { SETTING_COUNT = COUNT_OF(table) };

/* ---- Names ---- */

enum source { FROM_CALLER, FROM_ENVIRONMENT, FROM_FILE };

struct origin {
    enum source source;
    int line;
};

/* The winning text of each setting, and the names that are none. The latter wait until WEFT_LOG,
 * which may silence their warnings, is known. */
struct loader {
    const char *texts[SETTING_COUNT];
    char from_file[SETTING_COUNT][TEXT_ROOM];
    struct origin origins[SETTING_COUNT];
    struct stray {
        char name[NAME_ROOM];
        struct origin origin;
    } strays[STRAYS_MAX];
    size_t stray_count;
    char path[PATH_MAX];
    const char *rest; /* of the file's text */
    int line;
    int long_line; /* the first that is too long, or 0 */
    int line_max;
};

static const char *without_prefix(const char *name) {
    return strncasecmp(name, PREFIX, PREFIX_LENGTH) ? name : name + PREFIX_LENGTH;
}

/* The prefix is optional. Returns SETTING_COUNT if there is none. */
static size_t find(const char *name) {
    size_t index = 0;
    while (index < SETTING_COUNT &&
           strcasecmp(without_prefix(name), without_prefix(table[index].name)) != 0)
        index++;
    return index;
}

/* The number of letters to insert, delete or change. */
static size_t distance(const char *typed, const char *real) {
    size_t row[NAME_ROOM];
    size_t length = strlen(real);
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (; *typed; typed++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t changed = diagonal + (toupper((unsigned char)*typed) != real[i - 1]);
            diagonal = row[i];
            row[i] = min_u64(changed, min_u64(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

/* A name that holds the other, such as TIMEOUT or LOG_LEVEL, counts as near. */
static const char *nearest(const char *name, size_t *best) {
    const char *found = table[0].name;
    const char *typed = without_prefix(name);
    *best = SIZE_MAX;
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        const char *real = without_prefix(table[i].name);
        size_t edits = distance(typed, real);
        if (strcasestr(real, typed) || !strncasecmp(typed, real, strlen(real)))
            edits = min_u64(edits, 3);
        if (edits < *best) {
            *best = edits;
            found = table[i].name;
        }
    }
    return found;
}

static void show_origin(const struct loader *loader, struct origin origin, char text[TEXT_ROOM]) {
    if (origin.source == FROM_FILE)
        text_append(text, "line %d of %s", origin.line, loader->path);
    else
        text_append(text,
                    origin.source == FROM_CALLER ? "the program's settings" : "the environment");
}

/* Programs open many contexts, and one warning for a name is enough. */
static bool first_warning(const char *name) {
    static _Atomic uint64_t warned[64];
    uint64_t hash = 1;
    for (; *name; name++)
        hash = hash_u64(hash + (unsigned char)*name) | 1;
    for (size_t i = 0; i < COUNT_OF(warned); i++) {
        uint64_t seen = 0;
        if (atomic_compare_exchange_strong(&warned[i], &seen, hash))
            return true;
        if (seen == hash)
            break;
    }
    return false;
}

static void warn_of_strays(const struct loader *loader) {
    for (size_t i = 0; i < loader->stray_count && log_enabled(LOG_WARN); i++) {
        const struct stray *stray = &loader->strays[i];
        char where[TEXT_ROOM] = "";
        size_t edits;
        const char *real = nearest(stray->name, &edits);
        /* What looks like no name of ours may be a key on a line of its own. */
        bool quotable = edits <= 3 || without_prefix(stray->name) != stray->name;
        show_origin(loader, stray->origin, where);
        if (first_warning(stray->name))
            log_line(LOG_WARN, "%s in %s is no setting and is ignored; the nearest is %s",
                     quotable ? stray->name : "a name", where, real);
    }
}

/* ---- Sources, from the strongest down: the first text of a setting wins ---- */

static void offer(struct loader *loader, struct slice typed, const char *text,
                  struct origin origin) {
    char name[NAME_ROOM];
    (void)snprintf(name, sizeof name, "%.*s", (int)typed.length, typed.start);
    size_t index = find(name);
    if (index == SETTING_COUNT) {
        name[strcspn(name, ":" SPACES)] = '\0'; /* a value may follow */
        if (loader->stray_count < STRAYS_MAX) {
            memcpy(loader->strays[loader->stray_count].name, name, sizeof name);
            loader->strays[loader->stray_count++].origin = origin;
        }
        return;
    }
    if (!text[strspn(text, SPACES)] ||
        (loader->texts[index] && loader->origins[index].source < origin.source))
        return;
    if (origin.source == FROM_FILE) {
        (void)snprintf(loader->from_file[index], TEXT_ROOM, "%s", text);
        text = loader->from_file[index];
    }
    loader->texts[index] = text; /* within one source, the last one wins */
    loader->origins[index] = origin;
}

static bool offer_pair(struct loader *loader, const char *pair, enum source source) {
    const char *equals = strchr(pair, '=');
    if (equals)
        offer(loader, slice_trim(pair, (size_t)(equals - pair)), equals + 1,
              (struct origin){source, 0});
    return equals;
}

/* Drops quotes and a comment after "#", both of which inih keeps. False if a quote is left open. */
static bool bare_value(const char *value, char text[TEXT_ROOM]) {
    bool quoted = *value == '"' || *value == '\'';
    const char *end = quoted ? strchr(value + 1, *value) : value;
    if (!end)
        return false;
    for (; !quoted && *end; end++)
        if (*end == '#' && strchr(SPACES, end == value ? end[1] : end[-1]))
            break;
    struct slice bare = slice_trim(value + quoted, (size_t)(end - value - quoted));
    (void)snprintf(text, TEXT_ROOM, "%.*s", (int)bare.length, bare.start);
    end += quoted + strspn(end + quoted, SPACES);
    return !*end || *end == '#';
}

static int offer_line(void *user, const char *section, const char *name, const char *value) {
    struct loader *loader = user;
    struct slice heading = slice_trim(section, strlen(section));
    char text[TEXT_ROOM];
    if ((heading.length && !slice_is(heading, "weft")) || find(name) == find("CONFIG"))
        return 1;
    bool good = bare_value(value, text);
    if (good)
        offer(loader, slice_trim(name, strlen(name)), text,
              (struct origin){FROM_FILE, loader->line});
    explicit_bzero(text, sizeof text);
    return good;
}

/* Gives inih the next line. It drops the indent, which inih would take for a continued value, and
 * stops at a line that inih would silently cut short. */
static char *read_line(char *line, int room, void *user) {
    struct loader *loader = user;
    if (!*loader->rest)
        return NULL;
    size_t whole = strcspn(loader->rest, "\n");
    struct slice text = slice_trim(loader->rest, whole);
    loader->rest += whole + (loader->rest[whole] == '\n');
    loader->line++;
    loader->line_max = (room < TEXT_ROOM ? room : TEXT_ROOM) - 1;
    if (text.length && strchr("#;", *text.start))
        text.length = 0;
    if (text.length > (size_t)loader->line_max) {
        loader->long_line = loader->line;
        return NULL;
    }
    memcpy(line, text.start, text.length);
    line[text.length] = '\0';
    return line;
}

static weft_status read_file(struct loader *loader) {
    char *text;
    weft_status status = text_file_read(loader->path, "settings file", FILE_MAX, &text);
    if (status != WEFT_OK)
        return status;
    loader->rest = text;
    int bad_line = ini_parse_stream(read_line, loader, offer_line, loader);
    text_free(text);
    if (bad_line)
        return error_set(WEFT_ERR_INVALID, "line %d of %s is not of the form NAME = value",
                         bad_line, loader->path);
    if (loader->long_line)
        return error_set(WEFT_ERR_INVALID,
                         "line %d of %s has more than %d bytes; give a longer value in the "
                         "environment",
                         loader->long_line, loader->path, loader->line_max);
    return WEFT_OK;
}

static weft_status gather(struct loader *loader, const char *const *given, const char *file) {
    for (size_t i = 0; given && given[i]; i++)
        if (!offer_pair(loader, given[i], FROM_CALLER))
            return error_set(WEFT_ERR_INVALID,
                             "settings[%zu] has no \"=\"; write it as \"WEFT_NAME=value\"", i);
    if (file)
        offer(loader, slice_trim("CONFIG", strlen("CONFIG")), file,
              (struct origin){FROM_CALLER, 0});
    /* As secure_getenv() does: whoever starts a setuid program must not name its files. */
    for (char **entry = getauxval(AT_SECURE) ? NULL : environ; entry && *entry; entry++)
        if (without_prefix(*entry) != *entry)
            offer_pair(loader, *entry, FROM_ENVIRONMENT);
    file = loader->texts[find("CONFIG")];
    if (!file)
        return WEFT_OK;
    struct slice path = slice_trim(file, strlen(file));
    (void)snprintf(loader->path, sizeof loader->path, "%.*s", (int)path.length, path.start);
    return read_file(loader);
}

static weft_status refuse(const struct loader *loader, size_t index, const char *text) {
    const struct setting *setting = &table[index];
    char where[TEXT_ROOM] = "";
    char valid[TEXT_ROOM] = "";
    show_origin(loader, loader->origins[index], where);
    setting_show_valid(setting, valid);
    if (setting->type == SECRET)
        return error_set(WEFT_ERR_INVALID, "%s in %s is too short; use %s", setting->name, where,
                         valid);
    /* After a lost line break, a second setting follows, and it may be the key. */
    return error_set(WEFT_ERR_INVALID, "%s in %s cannot be \"%.*s\"; use %s", setting->name, where,
                     (int)min_u64(strcspn(text, "=\r\n"), NAME_ROOM), text, valid);
}

static bool holds_text(const struct setting *setting) {
    return setting->type == STRING || setting->type == SECRET;
}

static weft_status apply(const struct loader *loader, struct settings *settings) {
    const char *named = loader->texts[find("TRANSPORTS")];
    settings->transports_named = named && !strcasestr(named, "all");
    settings->linger_named = loader->texts[find("LINGER")];
    settings->budget_named = loader->texts[find("BUDGET")];
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        const char *text = loader->texts[i] ? loader->texts[i] : table[i].fallback;
        void *field = (char *)settings + table[i].offset;
        if (text && !setting_parse(&table[i], text, field))
            return refuse(loader, i, text);
        if (text && holds_text(&table[i]) && !*(char **)field)
            return error_no_memory("the settings");
    }
    settings->encrypt = settings->encryption == ENCRYPT_ON;
    uint64_t allowed = settings->encrypt ? encrypting_bits : UINT64_MAX;
    if (settings->transports_named && settings->transports & ~allowed)
        return error_set(WEFT_ERR_INVALID,
                         "WEFT_TRANSPORTS names a transport that cannot encrypt; "
                         "with WEFT_ENCRYPT=on, use only %s",
                         encrypting_transports);
    if (settings->encrypt && settings->nccl)
        return error_set(WEFT_ERR_INVALID, "WEFT_NCCL hands data to NCCL, which cannot encrypt; "
                                           "with WEFT_ENCRYPT=on, leave it off");
    settings->transports &= allowed;
    log_set_level((enum log_level)settings->log);
    return WEFT_OK;
}

static int launcher_rank(void) {
    static const char *const names[] = {"RANK", "PMIX_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK",
                                        "SLURM_PROCID"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *text = getenv(names[i]);
        if (text && isdigit((unsigned char)*text))
            return (int)min_u64(strtoull(text, NULL, 10), INT_MAX);
    }
    return -1;
}

weft_status settings_load(struct settings *settings, const char *const *given, const char *file) {
    static pthread_once_t listed = PTHREAD_ONCE_INIT;
    pthread_once(&listed, list_transports);
    struct loader loader = {0};
    *settings = (struct settings){
        .rank = -1, .size = -1, .restarts = -1, .verbs_gid = -1, .verbs_pkey = -1};
    weft_status status = gather(&loader, given, file);
    if (status == WEFT_OK)
        status = apply(&loader, settings);
    settings->label = settings->rank >= 0 ? settings->rank : launcher_rank();
    warn_of_strays(&loader);
    explicit_bzero(loader.from_file, sizeof loader.from_file);
    if (status != WEFT_OK)
        settings_free(settings);
    return status;
}

void settings_free(struct settings *settings) {
    if (settings->key)
        explicit_bzero(settings->key, strlen(settings->key));
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        if (holds_text(&table[i])) {
            char **field = (char **)((char *)settings + table[i].offset);
            free(*field);
            *field = NULL;
        }
    }
}

void settings_describe(const struct settings *settings,
                       void (*visit)(void *user, const weft_fact *fact), void *user) {
    for (const struct setting *setting = table; setting < table + SETTING_COUNT; setting++) {
        char room[TEXT_ROOM] = "";
        char note[TEXT_ROOM] = "";
        const char *value = setting_show(setting, (const char *)settings + setting->offset, room);
        text_append(note, "%s%s", setting->help, setting->type == STRING ? "" : ". Use ");
        setting_show_valid(setting, note);
        visit(user, &(weft_fact){
                        .kind = WEFT_FACT_SETTING,
                        .active = strcmp(value, setting->fallback ? setting->fallback : "") != 0,
                        .name = setting->name,
                        .value = value,
                        .note = note,
                        .subject = "",
                    });
    }
}
