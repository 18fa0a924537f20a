#pragma once

// An expression in the user's code. Sites are interned and never freed. Mirrored by `NativeSite` in sites.py.
struct Site {
  const char* file;                        // UTF-8
  int line, column, end_line, end_column;  // -1 where unknown
};
