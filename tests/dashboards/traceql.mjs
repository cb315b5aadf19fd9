// Parses the TraceQL in its argument, and prints the offsets of its syntax errors as JSON.
import { parser } from "@grafana/lezer-traceql";

const errors = [];
parser.parse(process.argv[2]).iterate({
  enter(node) {
    if (node.type.isError) errors.push(node.from);
  },
});
console.log(JSON.stringify(errors));
