/* Data-parallel k-means. Each rank keeps a share of the rows of a CSV file, and one allreduce a
 * round moves the centres.
 *
 *     weft run -n 4 build/examples/kmeans FILE.csv K
 *
 * It clusters by the columns that hold numbers. Each column and row that is left out is named. */
#include <strings.h>

#include "csv.h"
#include "example.h"

enum { ROUNDS_MAX = 300, CLUSTERS_MAX = 10000 };

static weft_team *world;

/* This rank's points. The file's rows are dealt out in turn, so row r is with rank r % size. */
struct points {
    int dimensions;
    size_t count, room;
    double *values; /* `dimensions` for each point */
    int32_t *rows;
};

static void *resize(void *memory, size_t count, size_t size) {
    memory = reallocarray(memory, count, size);
    if (!memory)
        fail("out of memory");
    return memory;
}

/* ---- Reading ---- */

struct table {
    const char *path;
    struct csv csv;
    long header_line; /* or 0 */
    int dimensions;
    int columns[CSV_FIELDS_MAX]; /* of each dimension */
    char names[CSV_FIELDS_MAX][CSV_FIELD_MAX];
    char last_words[CSV_FIELDS_MAX][CSV_FIELD_MAX]; /* an entry that is no number */
};

/* A column counts if at least half of its first entries are numbers. Every rank reads the same
 * rows, so all come to the same choices. */
static void find_columns(struct table *table) {
    static int numbers[CSV_FIELDS_MAX], words[CSV_FIELDS_MAX];
    struct csv *csv = &table->csv;
    double number;
    csv_rewind(csv);
    for (int row = 0; row < CSV_SAMPLE_ROWS && csv_row(csv); row++) {
        for (int column = 0; csv->count == csv->width && column < csv->width; column++) {
            if (csv_number(csv, column, &number)) {
                numbers[column]++;
            } else if (csv->fields[column][0]) {
                words[column]++;
                memcpy(table->last_words[column], csv->fields[column], CSV_FIELD_MAX);
            }
        }
    }
    for (int column = 0; column < csv->width; column++)
        if (numbers[column] && numbers[column] >= words[column])
            table->columns[table->dimensions++] = column;
}

/* The data begins at the first row with a number. Above it there may be titles and notes, and the
 * header is the row that names the most columns. */
static void find_header(struct table *table) {
    struct csv *csv = &table->csv;
    double number;
    int most_names = 0;
    for (csv_rewind(csv); csv_row(csv);) {
        int numbers = 0;
        int names = 0;
        for (int d = 0; csv->count == csv->width && d < table->dimensions; d++) {
            numbers += csv_number(csv, table->columns[d], &number);
            names += csv->fields[table->columns[d]][0] != 0;
        }
        if (numbers)
            return;
        if (names > most_names) {
            most_names = names;
            table->header_line = csv->line;
            memcpy(table->names, csv->fields, sizeof csv->fields);
        }
    }
}

/* Rank 0 names the columns that are left out. */
static void name_columns(struct table *table) {
    const struct csv *csv = &table->csv;
    int kept = 0;
    for (int column = 0, d = 0; column < csv->width; column++) {
        char *name = table->names[column];
        bool numeric = d < table->dimensions && table->columns[d] == column;
        bool index = table->header_line && !name[0] && !column; /* as pandas and R write it */
        d += numeric;
        if (!name[0])
            snprintf(name, CSV_FIELD_MAX, "column %d", column + 1);
        if (numeric && !index)
            table->columns[kept++] = column;
        else if (weft_rank(world) == 0 && numeric)
            fprintf(stderr, "%s: left out: column 1, an index without a name\n", table->path);
        else if (weft_rank(world) == 0 && table->last_words[column][0])
            fprintf(stderr, "%s: left out: %s, as \"%s\" is no plain number\n", table->path, name,
                    table->last_words[column]);
    }
    table->dimensions = kept;
}

static void open_table(struct table *table) {
    struct csv *csv = &table->csv;
    if (!csv_open(csv, table->path))
        fail("cannot read %s: %m", table->path);
    if (!csv->width || csv->width > CSV_FIELDS_MAX)
        fail("%s is empty, or has over %d columns", table->path, CSV_FIELDS_MAX);
    find_columns(table);
    find_header(table);
    if (table->dimensions)
        name_columns(table);
    if (!table->dimensions)
        fail("%s has no column of numbers such as -1234.5; save it as CSV, in UTF-8", table->path);
    csv_rewind(csv);
    while (csv->line < table->header_line && csv_row(csv))
        continue;
}

static bool is_total(const struct csv *csv) {
    for (int column = 0; column < csv->width; column++)
        if (!strcasecmp(csv->fields[column], "total") ||
            !strcasecmp(csv->fields[column], "grand total"))
            return true;
    return false;
}

static bool parse_point(const struct table *table, double *point) {
    const struct csv *csv = &table->csv;
    if (csv->unclosed)
        fail("%s:%ld: a quote is never closed", table->path, csv->line);
    if (csv->count != csv->width) {
        fprintf(stderr, "%s:%ld: left out: %d fields, not %d\n", table->path, csv->line, csv->count,
                csv->width);
        return false;
    }
    if (is_total(csv)) {
        fprintf(stderr, "%s:%ld: left out: a row of totals\n", table->path, csv->line);
        return false;
    }
    for (int d = 0; d < table->dimensions; d++) {
        int column = table->columns[d];
        if (!csv_number(csv, column, &point[d])) {
            fprintf(stderr, "%s:%ld: left out: \"%s\" in column %d is no number\n", table->path,
                    csv->line, csv->fields[column], column + 1);
            return false;
        }
    }
    return true;
}

static void read_share(struct table *table, struct points *points) {
    open_table(table);
    points->dimensions = table->dimensions;
    for (int32_t row = 0; csv_row(&table->csv); row++) {
        if (row == INT32_MAX)
            fail("%s has too many rows", table->path);
        if (row % weft_size(world) != weft_rank(world))
            continue;
        if (points->count == points->room) {
            points->room = 2 * points->room + 64;
            points->values =
                resize(points->values, points->room, points->dimensions * sizeof(double));
            points->rows = resize(points->rows, points->room, sizeof(int32_t));
        }
        if (parse_point(table, &points->values[points->count * points->dimensions]))
            points->rows[points->count++] = row;
    }
    if (ferror(table->csv.file))
        fail("cannot read %s: %m", table->path);
    fclose(table->csv.file);
}

/* ---- Clustering ---- */

/* The nearest of `k` centres to point `i`, and the square of its distance. */
static int nearest(const struct points *points, size_t i, const double *centres, int k,
                   double *square) {
    int dimensions = points->dimensions;
    int best = 0;
    *square = INFINITY;
    for (int c = 0; c < k; c++) {
        double sum = 0;
        for (int d = 0; d < dimensions; d++) {
            double gap = points->values[i * dimensions + d] - centres[c * dimensions + d];
            sum += gap * gap;
        }
        if (sum < *square) {
            *square = sum;
            best = c;
        }
    }
    return best;
}

/* Each centre starts at the point farthest from those before it. WEFT_MAXLOC finds that point's
 * row, the lowest if there is a tie, so the start does not depend on the number of ranks. */
static void seed(const struct points *points, double *centres, int k) {
    int dimensions = points->dimensions;
    for (int c = 0; c < k; c++) {
        struct {
            double square;
            int32_t row;
        } farthest = {0, 0};
        double *centre = &centres[c * dimensions];
        for (size_t i = 0; i < points->count; i++) {
            double square;
            nearest(points, i, centres, c, &square);
            if (square > farthest.square) {
                farthest.square = square;
                farthest.row = points->rows[i];
                memcpy(centre, &points->values[i * dimensions], dimensions * sizeof *centre);
            }
        }
        check(weft_allreduce(world, &farthest, &farthest, 1, WEFT_F64, WEFT_MAXLOC, NULL));
        if (farthest.square == 0)
            fail("there are only %d different points; ask for fewer clusters", c);
        int owner = farthest.row % weft_size(world);
        check(weft_broadcast(world, centre, dimensions, WEFT_F64, owner, NULL));
    }
}

/* One round. `sums` gets each cluster's coordinates added up, and after them its size. Every rank
 * gets the same bits from the allreduce, so all agree on whether a centre has moved. */
static bool move_centres(const struct points *points, double *centres, int k, double *sums) {
    int dimensions = points->dimensions;
    size_t stride = dimensions + 1;
    memset(sums, 0, k * stride * sizeof *sums);
    for (size_t i = 0; i < points->count; i++) {
        double square;
        double *sum = &sums[nearest(points, i, centres, k, &square) * stride];
        for (int d = 0; d < dimensions; d++)
            sum[d] += points->values[i * dimensions + d];
        sum[dimensions]++;
    }
    check(weft_allreduce(world, sums, sums, k * stride, WEFT_F64, WEFT_SUM, NULL));

    bool moved = false;
    for (int c = 0; c < k; c++) {
        const double *sum = &sums[c * stride];
        for (int d = 0; d < dimensions && sum[dimensions] > 0; d++) {
            double mean = sum[d] / sum[dimensions];
            moved = moved || mean != centres[c * dimensions + d];
            centres[c * dimensions + d] = mean;
        }
    }
    return moved;
}

static void print_clusters(const struct table *table, const double *centres, int k,
                           const double *sums) {
    int dimensions = table->dimensions;
    printf("%10s", "rows");
    for (int d = 0; d < dimensions; d++)
        printf("  %12s", table->names[table->columns[d]]);
    for (int c = 0; c < k; c++) {
        printf("\n%10.0f", sums[c * (dimensions + 1) + dimensions]);
        for (int d = 0; d < dimensions; d++)
            printf("  %12.6g", centres[c * dimensions + d]);
    }
    printf("\n");
}

int main(int argc, char **argv) {
    static struct table table;
    static struct points points;
    if (argc != 3)
        fail("give a CSV file and the number of clusters");
    int k = (int)number_argument(argc, argv, 2, 0, 1, CLUSTERS_MAX);
    check(weft_join(NULL, &world));
    table.path = argv[1];
    read_share(&table, &points);

    double *centres = resize(NULL, k, points.dimensions * sizeof(double));
    double *sums = resize(NULL, k, (points.dimensions + 1) * sizeof(double));
    seed(&points, centres, k);
    int rounds = 1;
    while (move_centres(&points, centres, k, sums) && rounds < ROUNDS_MAX)
        rounds++;
    if (weft_rank(world) == 0) {
        print_clusters(&table, centres, k, sums);
        printf("%s after %d rounds\n", rounds < ROUNDS_MAX ? "settled" : "stopped", rounds);
    }

    free(centres);
    free(sums);
    free(points.values);
    free(points.rows);
    weft_leave(world);
    return 0;
}
