# The demo's pipeline. The demo sets the variables.
name: ${NAME}
state_dir: state
kafka:
  bootstrap_servers: ${KAFKA}
source:
  topics: ["${NAME}-events"]
  time: {field: ts, format: millis}
  fields:
    id: {type: string, required: true}
    type: string
    user_id: string
    publisher_id: long
    price: double
    position: {type: long, path: slot.pos}
steps:
  - filter: type IS DISTINCT FROM 'test'
  - lookup:
      file: publishers.csv
      match: {publisher_id: id}
      add: {publisher: name, country: country}
  - derive: {revenue: price / 1000}
outputs:
  - topic: ${NAME}-enriched
    pushdown: true
    datasource:
      name: ${NAME}
      rollup: minute
      dimensions: [type, publisher, country, position]
      metrics:
        clicks: {count_where: "type = 'click'"}
        revenue: {sum: revenue}
        users: {approx_distinct: user_id}
druid:
  url: ${DRUID}
batch:
  # Small batches, so that the stop and the crash happen while a backlog remains.
  interval: 1s
  max_events: ${BATCH}
