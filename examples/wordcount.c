/* A shuffle: counts the words of files. A word is a run of bytes other than ASCII white space.
 *
 *     weft run -n 4 build/examples/wordcount FILE...
 *
 *   1. The files' bytes are split evenly, and each rank counts the words that start in its share.
 *   2. Each word's count goes to the rank that its hash names, which adds them up.
 *   3. Rank 0 collects the totals and prints "COUNT WORD" lines, the most frequent first. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>

#include "example.h"

enum { SHUFFLE = 1, COLLECT = 2 };

/* ---- A run of bytes that grows, and a hash table of words: nothing of Weft yet ---- */

struct bytes {
    char *data;
    size_t length, room;
};

static void append(struct bytes *bytes, const void *data, size_t length) {
    if (!bytes->data || bytes->room - bytes->length < length) {
        bytes->room = 2 * (bytes->length + length) + 64;
        char *grown = realloc(bytes->data, bytes->room);
        if (!grown)
            fail("out of memory");
        bytes->data = grown;
    }
    memcpy(bytes->data + bytes->length, data, length);
    bytes->length += length;
}

/* In a message, each word is its head and then its text. */
struct head {
    uint64_t count, length;
};

struct word {
    struct word *next;
    uint64_t hash;
    struct head head;
    char text[];
};

struct table {
    struct word **buckets;
    size_t bucket_count, word_count;
};

/* FNV-1a, with the high bits folded in. */
static uint64_t hash_of(const char *text, size_t length) {
    uint64_t hash = 0xcbf29ce484222325U;
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ (unsigned char)text[i]) * 0x100000001b3U;
    return hash ^ (hash >> 29);
}

/* Empties the table, and returns its words as one list. */
static struct word *table_take(struct table *table) {
    struct word *list = NULL;
    for (size_t i = 0; i < table->bucket_count; i++) {
        for (struct word *word; (word = table->buckets[i]);) {
            table->buckets[i] = word->next;
            word->next = list;
            list = word;
        }
    }
    free(table->buckets);
    *table = (struct table){0};
    return list;
}

static void table_link(struct table *table, struct word *word) {
    struct word **bucket = &table->buckets[word->hash % table->bucket_count];
    word->next = *bucket;
    *bucket = word;
    table->word_count++;
}

static void table_add(struct table *table, const char *text, struct head head) {
    if (table->word_count == table->bucket_count) {
        size_t count = 2 * table->bucket_count + 1021;
        struct word *list = table_take(table);
        *table = (struct table){allocate(count, sizeof(struct word *)), count, 0};
        for (struct word *word; (word = list);) {
            list = word->next;
            table_link(table, word);
        }
    }
    uint64_t hash = hash_of(text, head.length);
    for (struct word *word = table->buckets[hash % table->bucket_count]; word; word = word->next) {
        if (word->hash == hash && word->head.length == head.length &&
            !memcmp(word->text, text, head.length)) {
            word->head.count += head.count;
            return;
        }
    }
    struct word *word = allocate(1, sizeof *word + head.length);
    word->hash = hash;
    word->head = head;
    memcpy(word->text, text, head.length);
    table_link(table, word);
}

/* ---- 1. Reading ---- */

static bool in_word(int byte) {
    return byte != EOF && byte != ' ' && (byte < '\t' || byte > '\r');
}

/* Counts the words that start from `start` up to `end`. The last may reach beyond `end`. */
static void count_part(struct table *table, const char *path, uint64_t start, uint64_t end) {
    FILE *file = fopen(path, "re");
    if (!file || (start && fseeko(file, (off_t)start - 1, SEEK_SET)))
        fail("%s: %m", path);
    /* A word that began before the start belongs to an earlier rank. */
    uint64_t at = start;
    if (start)
        while (in_word(getc_unlocked(file)) && at < end)
            at++;

    struct bytes word = {0};
    for (; at < end && !feof(file) && !ferror(file); at += word.length + 1) {
        word.length = 0;
        for (int byte; in_word(byte = getc_unlocked(file));)
            append(&word, &(char){(char)byte}, 1);
        if (word.length)
            table_add(table, word.data, (struct head){1, word.length});
    }
    if (ferror(file) || fclose(file))
        fail("%s: %m", path);
    free(word.data);
}

/* Returns -1, and says why, unless the ranks can each read a part of it. */
static int64_t size_of(const char *path) {
    struct stat status;
    const char *problem = NULL;
    if (stat(path, &status) || access(path, R_OK))
        problem = strerror(errno);
    else if (!S_ISREG(status.st_mode))
        problem = S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a regular file";
    if (problem)
        (void)fprintf(stderr, "wordcount: cannot read %s: %s\n", path, problem);
    return problem ? -1 : status.st_size;
}

static bool count_share(weft_team *world, struct table *table, char **paths, int count) {
    /* Rank 0 looks at the files and tells the others, so that all split them alike. */
    int64_t *sizes = allocate((size_t)count, sizeof *sizes);
    for (int i = 0; weft_rank(world) == 0 && i < count; i++)
        sizes[i] = size_of(paths[i]);
    check(weft_broadcast(world, sizes, (uint64_t)count, WEFT_I64, 0, NULL));

    bool readable = true;
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        readable &= sizes[i] >= 0;
        total += sizes[i];
    }
    int64_t share = total / weft_size(world) + 1;
    int64_t start = share * weft_rank(world); /* counted from the start of file i */
    for (int i = 0; readable && i < count; start -= sizes[i++]) {
        /* The last part of a file runs to its end, whatever its size said: see /proc. */
        if (start + share > 0 && start <= sizes[i])
            count_part(table, paths[i], start < 0 ? 0 : (uint64_t)start,
                       start + share > sizes[i] ? UINT64_MAX : (uint64_t)(start + share));
    }
    free(sizes);
    return readable;
}

/* ---- 2. The shuffle ---- */

/* Adds the words of one message, whose length only the sender knows. */
static void receive_words(weft_worker *worker, weft_peer *from, uint64_t tag, struct table *table) {
    /* A probe tells the length. It also claims the message, so nothing else can receive it. */
    weft_envelope envelope;
    weft_message *message;
    weft_recv_args args = {.size = sizeof args, .source = from, .tag = tag};
    weft_status status;
    while ((status = weft_probe(worker, &args, &envelope, &message)) == WEFT_AGAIN)
        check(weft_worker_wait(worker, WEFT_FOREVER));
    check(status);

    char *data = allocate(envelope.length, 1);
    check(
        weft_message_recv(message, &(weft_buffer){.base = data, .length = envelope.length}, NULL));
    struct head head;
    for (uint64_t at = 0; at < envelope.length; at += sizeof head + head.length) {
        memcpy(&head, data + at, sizeof head);
        table_add(table, data + at + sizeof head, head);
    }
    free(data);
}

/* Moves every word to one of the first `owners` ranks, chosen by its hash. */
static void shuffle(weft_team *world, struct table *table, int owners, uint64_t tag) {
    struct bytes *parcels = allocate((size_t)owners, sizeof *parcels);
    weft_op *sends = allocate((size_t)owners, sizeof *sends);
    for (struct word *word, *list = table_take(table); (word = list); free(word)) {
        struct bytes *parcel = &parcels[(word->hash >> 32) % (uint64_t)owners];
        append(parcel, &word->head, sizeof word->head);
        append(parcel, word->text, word->head.length);
        list = word->next;
    }

    /* The sends must not block: a large one ends only after its receiver has asked for it. A rank
     * sends to itself as to any other, and an empty parcel is a message too. */
    for (int rank = 0; rank < owners; rank++)
        check(weft_send(weft_team_peer(world, rank), parcels[rank].data, parcels[rank].length, tag,
                        &sends[rank]));
    for (int rank = 0; weft_rank(world) < owners && rank < weft_size(world); rank++)
        receive_words(weft_team_worker(world), weft_team_peer(world, rank), tag, table);
    for (int rank = 0; rank < owners; rank++) {
        check(weft_wait(&sends[rank]));
        free(parcels[rank].data);
    }
    free(parcels);
    free(sends);
}

/* ---- 3. Printing ---- */

static int by_count_then_text(const void *left, const void *right) {
    const struct word *a = *(struct word *const *)left;
    const struct word *b = *(struct word *const *)right;
    if (a->head.count != b->head.count)
        return a->head.count < b->head.count ? 1 : -1;
    bool shorter = a->head.length < b->head.length;
    int order = memcmp(a->text, b->text, shorter ? a->head.length : b->head.length);
    return order ? order : shorter ? -1 : 1;
}

static void print_words(struct table *table) {
    struct word **words = allocate(table->word_count, sizeof(struct word *));
    size_t count = 0;
    for (struct word *word = table_take(table); word; word = word->next)
        words[count++] = word;
    qsort(words, count, sizeof(struct word *), by_count_then_text);
    for (size_t i = 0; i < count; i++) {
        printf("%" PRIu64 " ", words[i]->head.count);
        (void)fwrite(words[i]->text, 1, words[i]->head.length, stdout);
        putchar('\n');
        free(words[i]);
    }
    free(words);
    if (fflush(stdout) || ferror(stdout))
        fail("cannot write the counts: %m");
}

int main(int argc, char **argv) {
    if (argc < 2)
        fail("give the files whose words to count");
    weft_team *world;
    check(weft_join(NULL, &world));

    struct table table = {0};
    bool readable = count_share(world, &table, &argv[1], argc - 1);
    if (readable) {
        shuffle(world, &table, weft_size(world), SHUFFLE);
        shuffle(world, &table, 1, COLLECT); /* with one owner, all goes to rank 0 */
        print_words(&table);
    }
    int status = !readable && weft_rank(world) == 0;
    weft_leave(world);
    return status;
}
