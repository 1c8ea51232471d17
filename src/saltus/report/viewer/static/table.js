// A table that sorts by any column, and draws one page of rows at a time.

const PAGE_ROWS = 100;

// A column has a `name`, a `value` to sort by, and optionally `show`, `help` and `text` (it is not a number).
// `order` is the caller's, so that it outlives the table.
function sortableTable(columns, rows, order) {
  const holder = html("div", { class: "table card" });

  function sorted() {
    const { value, text } = columns[order.column];
    const collator = new Intl.Collator("en", { numeric: true });
    const sign = order.descending ? -1 : 1;
    const known = rows.filter((row) => value(row) != null);
    known.sort((a, b) => sign * (text ? collator.compare(value(a), value(b)) : value(a) - value(b)));
    return known.concat(rows.filter((row) => value(row) == null));
  }

  function heading(column, i) {
    const active = i === order.column;
    function onclick() {
      Object.assign(order, { column: i, descending: active ? !order.descending : !column.text });
      draw(PAGE_ROWS);
    }
    const direction = active && (order.descending ? "descending" : "ascending");
    const attributes = { class: column.text && "text", title: column.help, "aria-sort": direction };
    return html("th", attributes, column.value ? html("button", { onclick }, column.name) : column.name);
  }

  function line(row) {
    const cell = (column) => html("td", { class: column.text && "text" }, (column.show ?? column.value)(row));
    return html("tr", {}, columns.map(cell));
  }

  function draw(most) {
    const head = html("thead", {}, html("tr", {}, columns.map(heading)));
    holder.replaceChildren(html("table", {}, head, html("tbody", {}, sorted().slice(0, most).map(line))));
    if (rows.length > most) {
      const label = `Showing ${count(most)} of ${count(rows.length)}. Show more`;
      holder.append(html("button", { class: "more", onclick: () => draw(2 * most) }, label));
    }
  }

  draw(PAGE_ROWS);
  return holder;
}

function bar(share, label) {
  const filled = html("i", { style: { width: `${100 * Math.min(share ?? 0, 1)}%` } });
  return html("span", { class: "bar" }, label, html("span", {}, filled));
}
