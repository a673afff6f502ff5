#pragma once

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace lockstep {

// Escapes `text` for use as the content of an element, or as an attribute in double quotes.
inline std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(text,
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

inline constexpr char kPageHead[] = R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2733; background: #fff; max-width: 1000px;
       margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere; }
h1 { font-size: 24px; margin: 0; }
h2 { font-size: 18px; margin: 28px 0 8px; }
h3 { font-size: 15px; margin: 14px 0 4px; }
p { margin: 6px 0; }
a { color: #1b5fa8; }
td.long { white-space: normal; min-width: 14em; }
.quiet, th, dt, figcaption { color: #56626f; }
#verdict { font-size: 17px; margin: 14px 0; padding: 10px 14px; background: #f3f5f7;
           border-left: 5px solid currentColor; }
#verdict span { color: #1d2733; }
.IDENTICAL, .EQUIVALENT, .SUCCEEDED { color: #14734a; }
.INCONCLUSIVE, .CANCELLED { color: #8a5a00; }
.DIVERGED, .FAILED { color: #b3192f; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; white-space: nowrap; }
th, td { text-align: left; padding: 3px 14px 3px 0; border-bottom: 1px solid #e3e7eb; }
th { font-weight: normal; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 1px 16px; margin: 8px 0; }
dd { margin: 0; }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 400px), 1fr)); gap: 8px 20px; }
figure { margin: 8px 0; }
svg { width: 100%; font-size: 11px; fill: #56626f; }
.grid { stroke: #e3e7eb; }
.line { fill: none; stroke-linecap: round; stroke-linejoin: round; }
.cell { shape-rendering: crispEdges; }
.first { fill: none; stroke: #000; stroke-width: 2; }
.key { display: inline-block; width: 14px; height: 5px; margin: 0 6px 3px 0; }
.mesh { display: flex; flex-wrap: wrap; gap: 6px; }
.rank { border: 1px solid #c9d0d7; border-radius: 4px; padding: 3px 9px; font-size: 13px; }
.rank.suspect { border: 2px solid #b3192f; }
</style>
)html";

// Makes the browser reload the page every five seconds.
inline constexpr char kRefresh[] = R"(<meta http-equiv="refresh" content="5">)";

// An element with the escaped `text` as its content, and `kind` as its CSS class.
inline std::string Element(std::string_view tag, std::string_view text,
                           std::string_view kind = "") {
  return absl::StrCat("<", tag, kind.empty() ? "" : absl::StrCat(" class=\"", kind, "\""), ">",
                      Escaped(text), "</", tag, ">");
}

inline std::string Link(std::string_view target, std::string_view text) {
  return absl::StrCat("<a href=\"", Escaped(target), "\">", Escaped(text), "</a>");
}

}  // namespace lockstep
