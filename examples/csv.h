/* A reader of CSV files as spreadsheets and scripts save them: with or without a byte order mark,
 * any line ending, blank lines, quoted fields, and commas, semicolons or tabs between fields. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CSV_FIELDS_MAX = 4096, CSV_FIELD_MAX = 64, CSV_SAMPLE_ROWS = 100 };

struct csv {
    FILE *file;
    int separator;
    int width; /* of most rows; 0 if there are none */
    long next_line;
    /* The last row. Fields beyond the limit are only counted, and a long one ends in "...". */
    long line;
    int count;
    bool unclosed; /* a quote ran on to the end of the file */
    char fields[CSV_FIELDS_MAX][CSV_FIELD_MAX];
};

/* Every line ending comes out as '\n'. */
static inline int csv_get(struct csv *csv) {
    int c = getc(csv->file);
    if (c == '\r' && (c = getc(csv->file)) != '\n') {
        ungetc(c, csv->file);
        c = '\n';
    }
    csv->next_line += c == '\n';
    return c;
}

/* Reads a field without the spaces around it, and returns the character that ended it. */
static inline int csv_field(struct csv *csv, char *field) {
    size_t length = 0;
    int c;
    while ((c = csv_get(csv)) == ' ')
        continue;
    bool quoted = c == '"';
    for (c = quoted ? csv_get(csv) : c; c != EOF; c = csv_get(csv)) {
        if (quoted && c == '"') {
            c = csv_get(csv);
            quoted = c == '"'; /* two quotes stand for one */
        }
        if (c == EOF || (!quoted && (c == csv->separator || c == '\n')))
            break;
        if (length < CSV_FIELD_MAX - 1)
            field[length++] = (char)(c ? c : '?');
        else if (c != ' ')
            memset(field + length - 3, '.', 3);
    }
    while (length && field[length - 1] == ' ')
        length--;
    field[length] = '\0';
    csv->unclosed = quoted;
    return c;
}

/* Reads the next row that is not blank. False at the end of the file. */
static inline bool csv_row(struct csv *csv) {
    char surplus[CSV_FIELD_MAX];
    bool blank = true;
    for (int end = '\n'; blank && end != EOF;) {
        csv->line = csv->next_line;
        csv->count = 0;
        do {
            char *field = csv->count < CSV_FIELDS_MAX ? csv->fields[csv->count] : surplus;
            end = csv_field(csv, field);
            blank = blank && !field[0];
            csv->count++;
        } while (end == csv->separator);
    }
    return !blank;
}

static inline void csv_rewind(struct csv *csv) {
    char mark[3];
    rewind(csv->file);
    if (fread(mark, 1, 3, csv->file) != 3 || memcmp(mark, "\xef\xbb\xbf", 3) != 0)
        rewind(csv->file);
    csv->line = 0;
    csv->next_line = 1;
}

/* The commonest number of fields among the first rows, and how many have it. */
static inline int csv_usual_width(struct csv *csv, int *rows) {
    int widths[CSV_SAMPLE_ROWS];
    int usual = 0;
    *rows = 0;
    csv_rewind(csv);
    for (int row = 0; row < CSV_SAMPLE_ROWS && csv_row(csv); row++) {
        int alike = 0;
        widths[row] = csv->count;
        for (int i = 0; i <= row; i++)
            alike += widths[i] == csv->count;
        if (alike > *rows) {
            *rows = alike;
            usual = csv->count;
        }
    }
    return usual;
}

/* False, with errno set, unless it is a file that can be read more than once. */
static inline bool csv_open(struct csv *csv, const char *path) {
    csv->file = fopen(path, "re");
    if (!csv->file)
        return false;
    if (fseek(csv->file, 0, SEEK_SET) != 0 || (getc(csv->file) == EOF && ferror(csv->file))) {
        fclose(csv->file);
        return false;
    }
    /* The separator that splits the most rows alike. In a tie commas lose: they may be decimal. */
    int separator = ',';
    int most_rows = 0;
    csv->width = 0;
    for (const char *candidate = "\t;,"; *candidate; candidate++) {
        int rows;
        csv->separator = (unsigned char)*candidate;
        int width = csv_usual_width(csv, &rows);
        if (width > 1 ? rows > most_rows : !most_rows) {
            separator = csv->separator;
            most_rows = width > 1 ? rows : 0;
            csv->width = width;
        }
    }
    csv->separator = separator;
    csv_rewind(csv);
    return true;
}

/* False unless that field of the last row is a finite number. */
static inline bool csv_number(const struct csv *csv, int column, double *number) {
    char text[CSV_FIELD_MAX];
    memcpy(text, csv->fields[column], sizeof text);
    char *comma = csv->separator == ';' ? strchr(text, ',') : NULL;
    if (comma)
        *comma = '.';
    if (!strncmp(text, "\u2212", 3)) /* the typographic minus */
        memcpy(text, (char[]){' ', ' ', '-'}, 3);
    char *end;
    *number = strtod(text, &end);
    return end != text && !*end && isfinite(*number);
}
